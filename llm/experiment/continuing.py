"""Continued pretraining: what the recipe `continue` takes from the model, and from the corpora."""

import logging
import math
from typing import Any

import pydantic

from llm import schema, storage
from llm.data.config import DataConfig
from llm.data.corpus import MANIFEST, concurrently, open_all
from llm.data.mixture import Stages
from llm.experiment.pretrained import Pretrained, framing_of, open_pretrained, suited_rate, with_positions_for
from llm.experiment.recipe import Recipe
from llm.experiment.shares import MAX_EPOCHS

log = logging.getLogger(__name__)

NAME = "continue"
_DROPOUTS = ("dropout", "attention_dropout", "activation_dropout")
_OF_THE_DATA = {"seq_len", "target_len", "mask_documents", "languages"}
# For each model_type, the bundled recipe with the objective that it was pretrained with. The rest are causal.
_PRETRAINED_AS = {
    "bert": "bert-base",
    "albert": "albert-base",
    "electra": "electra-base",
    "xlnet": "xlnet-base",
    "t5": "t5-base",
    "bart": "bart-base",
    **dict.fromkeys(("roberta", "xlm-roberta", "distilbert"), "roberta-base"),
}
_LONGEST_CONTEXT = 8192  # a longer one is usually reached in a short last stage of pretraining
# Tokens in a batch for each root of a token in the run: 8k for 1M tokens, and 2.5M for 100B.
_BATCH_FACTOR = 8
_FEWEST_SEQUENCES, _MOST_BATCH_TOKENS = 8, 1 << 22
_ASSUMED_TOKENS = 1_000_000_000


def for_new_run(written: schema.Written, location: str) -> dict[str, Any]:
    pretrained = open_pretrained(location)
    found = _as_recorded(pretrained.recipe) if pretrained.recipe else _as_described(pretrained)
    found["model"] = with_positions_for(pretrained.stored.config.model_dump(), written)

    kind = str(written.get("optimizer.kind") or found["optimizer"]["kind"])
    if kind != found["optimizer"]["kind"]:
        found["optimizer"] = {}
    found["optimizer"]["learning_rate"] = suited_rate(pretrained, kind, written)

    # A mistake in the user's keys is reported, with its place, when the whole recipe is validated.
    try:
        data = DataConfig.model_validate(found["data"] | (written.get("data") or {}))
        asked = pydantic.TypeAdapter(schema.Count | None).validate_python(written.get("train.tokens"))
    except (pydantic.ValidationError, TypeError):
        return found | {"train": {"tokens": 1, "batch_size": 1}}
    tokens = asked or _one_epoch(data)
    if tokens is None:
        tokens = _ASSUMED_TOKENS
        log.info("The corpora are not at hand, so they are taken to have %s tokens.", f"{tokens:,}")
    batch = batch_size(tokens, data.seq_len)
    if pretrained.recipe:
        batch = min(batch, pretrained.recipe.train.batch_size)
    found["train"] |= {"tokens": tokens, "batch_size": batch}
    return found


def for_resumed_run(recipe: Recipe) -> dict[str, Any]:
    """The same keys, as the run has them."""
    found = _as_recorded(recipe)
    found["train"] |= recipe.train.model_dump(include={"steps", "tokens", "batch_size"})
    return found | {"model": recipe.model.model_dump()}


def _as_recorded(recipe: Recipe) -> dict[str, Any]:
    return {
        "objective": recipe.objective.model_dump(),
        "data": recipe.data.model_dump(include=_OF_THE_DATA),
        "train": recipe.train.model_dump(include=set(_DROPOUTS)),
        "optimizer": recipe.optimizer.model_dump(),
    }


def _as_described(pretrained: Pretrained) -> dict[str, Any]:
    """Of a model that has no recipe of pretraining: an import, a converted folder or a fine-tuning run."""
    known, model = pretrained.stored.description, pretrained.stored.config
    published = _published_recipe(pretrained)
    objective = known.objective or (published.objective if published else None)
    if objective and objective.sentence_task and "sentence/out/kernel" not in pretrained.stored.weights:
        objective = objective.replace(sentence_task=None)
    if objective and not known.objective:
        objective = objective.replace(framing=framing_of(pretrained.stored) or objective.framing)

    if published:
        mask_documents = published.data.mask_documents
    else:
        mask_documents = not (objective and (objective.sentence_task or objective.kind == "permutation"))
    context = model.max_positions or (published.data.seq_len if published else _LONGEST_CONTEXT)
    data = {
        "seq_len": min(context, _LONGEST_CONTEXT),
        "mask_documents": mask_documents,
        "languages": known.languages or None,
    }
    # T5's weights differ in size by orders of magnitude, so it needs Adafactor's relative steps.
    relative = published and published.optimizer.kind == "adafactor"
    return {
        "objective": objective.model_dump() if objective else {},
        "data": data,
        "train": dict(zip(_DROPOUTS, _dropouts(pretrained), strict=True)),
        "optimizer": published.optimizer.model_dump() if published and relative else {"kind": "adamw"},
    }


def _published_recipe(pretrained: Pretrained) -> Recipe | None:
    origin = pretrained.stored.description.origin
    model_type = str(origin.config.get("model_type")) if origin else ""
    if model_type == "electra" and pretrained.has_output_layer:  # a generator
        model_type = "roberta"
    name = _PRETRAINED_AS.get(model_type)
    return schema.load(Recipe, name) if name else None


def _dropouts(pretrained: Pretrained) -> tuple[float, ...]:
    from llm.convert.importing import choose

    known = pretrained.stored.description
    if known.dropout or not known.origin:
        return known.dropout or (0.0, 0.0, 0.0)
    config = known.origin.config
    architecture, _ = choose(config, pretrained.stored.name)
    return tuple((config.get(keys[0]) or 0.0) if keys else 0.0 for keys in architecture.dropout)


def _one_epoch(data: DataConfig) -> int | None:
    """The tokens of the corpora, or fewer if the weights would repeat one too often. None if not known."""
    paths = {name: entry.path for name, entry in data.corpora.items() if entry.path}
    prepared = concurrently(lambda name: MANIFEST in storage.sizes(storage.resolve(paths[name])), paths)
    corpora = open_all({name: path for name, path in paths.items() if prepared[name]})
    sizes, padded = {}, {}
    for name, entry in data.corpora.items():
        if corpus := corpora.get(name):
            sizes[name] = padded[name] = corpus.train_tokens
            if corpus.paired:
                padded[name] = (corpus.documents - len(corpus.held_out)) * data.seq_len
        elif entry.tokens:
            sizes[name] = padded[name] = entry.tokens
        else:
            return None
    if not sizes:
        return None
    shares = Stages(data, sizes).largest_shares()
    most = min(MAX_EPOCHS * padded[name] / share for name, share in shares.items())
    return max(1, int(min(sum(padded[name] for name in shares), most)))


def batch_size(tokens: int, seq_len: int) -> int:
    """Sequences in a step of a run of so many tokens: a power of two, which the usual meshes divide."""
    wanted = min(_BATCH_FACTOR * math.sqrt(tokens), _MOST_BATCH_TOKENS) / seq_len
    return 1 << round(math.log2(max(wanted, _FEWEST_SEQUENCES)))
