"""Loading the weights of the pretrained model in `init_from`."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from llm.config.model import ModelConfig
from llm.config.recipe import Recipe, model_config
from llm.convert.rewrites import differences, move_positions, spelled
from llm.convert.stored import STACKED, StoredModel, flat, nested
from llm.errors import UserError
from llm.tokenizer import Tokenizer
from llm.types import Params

log = logging.getLogger(__name__)


_POSITIONS = "/positions/embedding"
_TYPES = "/types/embedding"
_BY_TOKEN = ("/embedding/embedding", "/unembedding/embedding", "/output/bias")
_SIZES = ("vocab_size", "max_positions")
_MOST_PADDING = 1024  # rows of a token table beyond its tokenizer's ids


def check_vocabulary(stored: StoredModel, ours: Tokenizer) -> None:
    """Refuses corpora whose ids mean something else to the model."""
    rows = stored.config.vocab_size or 0
    if not stored.tokenizer:
        try:
            stored.read_foreign_tokenizer()
        except UserError as error:
            raise UserError(
                f"{error}\nWithout its tokenizer, a run would not know the special tokens of {stored.name}. "
                "If the corpora have its ids and it needs no BOS token, set init_partial=true."
            ) from None
    if not _same_ids(stored, ours):
        raise UserError(
            f"init_from={stored.name} has another vocabulary than the corpora, so it would lose all that it "
            f"knows of tokens. Prepare them with --tokenizer {stored.name}. To train new token tables "
            "instead, set init_partial=true."
        )
    if not stored.tokenizer and abs(rows - ours.vocab_size) > _MOST_PADDING:
        raise UserError(
            f"init_from={stored.name} has no tokenizer and {rows:,} ids, but the corpora's tokenizer has "
            f"{ours.vocab_size:,}. Prepare them with the one that it was trained with. If the ids that both "
            "have do mean the same, set init_partial=true."
        )


def _same_ids(stored: StoredModel, ours: Tokenizer) -> bool:
    """Whether one vocabulary is the start of the other. A model without a tokenizer is taken on trust."""
    if stored.description.fingerprint == ours.fingerprint or not stored.tokenizer:
        return True
    return ours.shares_ids(stored.tokenizer)


class PretrainedWeights:
    """Making one checks that its weights fit, before anything is compiled."""

    def __init__(
        self,
        stored: StoredModel,
        recipe: Recipe,
        wanted: Params,
        tokenizer: Tokenizer,
        ids: int | None = None,
    ) -> None:
        """`ids` is how many rows of its tables are kept, if that is known."""
        location, model = stored.name, model_config(recipe)
        for key, (offset, _) in differences(model, stored.config).items():
            if key.endswith("position_offset"):
                stored = move_positions(stored, key, offset)
        self._stored = stored
        theirs, ours, self._tokens = stored.weights, flat(wanted), ids or self._shared_tokens(tokenizer)
        self._loaded = {
            name: jax.ShapeDtypeStruct(theirs[name].shape, like.dtype, sharding=like.sharding)
            for name, like in ours.items()
            if name in theirs and (self._tokens or not name.endswith(_BY_TOKEN))
        }
        if model.stacks and stored.config.stacks and not model.stacks.keys() & stored.config.stacks:
            raise UserError(
                f"init_from={location} does not fit: its {stored.config.family} model has no stack in common "
                "with this one."
            )
        for name in self._loaded:
            skip = name.endswith((_POSITIONS, _TYPES, *_BY_TOKEN))  # a table may grow or shrink
            if theirs[name].shape[skip:] != ours[name].shape[skip:]:
                raise UserError(
                    f"init_from={location} does not fit: {name} is {theirs[name].shape} there and "
                    f"{ours[name].shape} here. Leave out the model keys that change its shape."
                )
        if stored.config.stacks and not recipe.init_partial:
            self._check_most_layers_load(ours)
        self._report(model, ours)

    def _check_most_layers_load(self, ours: Mapping[str, Any]) -> None:
        def in_layers(weights: Mapping[str, Any]) -> int:
            names = (name for name in weights if name.startswith("backbone/") and STACKED.match(name))
            return sum(math.prod(weights[name].shape) for name in names)

        loaded = in_layers(self._loaded)
        for weights, outcome in ((ours, "start from random values"), (self._stored.weights, "be left out")):
            if 2 * loaded < in_layers(weights):
                raise UserError(
                    f"With init_from={self._stored.name}, {1 - loaded / in_layers(weights):.0%} of the "
                    f"layers' weights would {outcome}. The recipe `continue` keeps the whole "
                    f"{self._stored.config.family} model. To take only a part, set init_partial=true."
                )

    def _shared_tokens(self, ours: Tokenizer) -> int:
        """How many ids, from 0 on, mean the same to both."""
        stored = self._stored
        if not _same_ids(stored, ours):
            log.warning("init_from: %s has another vocabulary than the corpora.", stored.name)
            return 0
        if not stored.tokenizer:
            log.warning(
                "init_from: %s has no tokenizer, so its ids are taken to be the corpora's.", stored.name
            )
        theirs = stored.tokenizer or ours
        return min(ours.vocab_size, theirs.vocab_size, stored.config.vocab_size or 0)

    def _report(self, model: ModelConfig, ours: dict[str, jax.ShapeDtypeStruct]) -> None:
        stored = self._stored
        step = "".join(f"step {step} of " for step in stored.description.steps[-1:])
        log.info("init_from: %d weights from %s%s are loaded:", len(self._loaded), step, stored.name)
        owners: dict[str, dict[str, None]] = {}
        for name in self._loaded:
            steps = name.split("/")
            depth = 3 if steps[2:3] == ["layers"] else 2 if steps[1:2] in (["encoder"], ["decoder"]) else 1
            owners.setdefault("/".join(steps[:depth]), {}).update(dict.fromkeys(steps[depth : depth + 1]))
        for owner, parts in owners.items():
            log.info("  %s: %s", owner, ", ".join(parts) or "whole")

        for label, names in (("starts afresh", ours), ("is not used", stored.weights)):
            for name in sorted(names.keys() - self._loaded):
                log.warning("init_from: %s %s.", name, label)
        for name, like in self._loaded.items():
            rows, wanted = self._rows(name, ours[name].shape), ours[name].shape[:1]
            if rows is not None and rows < wanted[0]:
                what = "ids" if name.endswith(_BY_TOKEN) else name.split("/")[-2]
                start = "from the mean of the others" if what == "ids" else "afresh"
                log.warning("init_from: in %s, the %s from %d on start %s.", name, what, rows, start)
            if rows is not None and rows < like.shape[0]:
                log.info("init_from: in %s, the rows from %d on are not used.", name, rows)
        for key, (here, there) in differences(model, stored.config, stored.has_output_layer).items():
            if key not in _SIZES:
                log.warning(
                    "init_from: model.%s is %s here, but the weights were trained with %s.",
                    *(key, spelled(here), spelled(there)),
                )

    def _rows(self, name: str, shape: tuple[int, ...]) -> int | None:
        """How many rows of a table are taken."""
        if name.endswith(_BY_TOKEN):
            return self._tokens
        return min(shape[0], self._loaded[name].shape[0]) if name.endswith((_POSITIONS, _TYPES)) else None

    def load_into(self, fresh: Params) -> Params:
        theirs, ours = flat(self._stored.load(nested(self._loaded))), flat(fresh)
        for name, value in theirs.items():
            start, rows = ours[name], self._rows(name, ours[name].shape)
            if name.endswith(_BY_TOKEN):
                # A fresh row's logit is near 0, which in a trained model can be far above all the others.
                start = jnp.broadcast_to(value[:rows].mean(0), start.shape)
            ours[name] = jax.device_put(
                value if rows is None else start.at[:rows].set(value[:rows]), ours[name].sharding
            )
        return nested(ours)
