"""A model on disk, in any format. Its weights are read only when asked for, a layer at a time."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pydantic
from flax import traverse_util

from llm.config.finetune import TaskConfig
from llm.config.model import HeadConfig, ModelConfig
from llm.config.objective import ObjectiveConfig
from llm.config.schema import Config, flatten
from llm.errors import UserError
from llm.model import transformer
from llm.model.heads import Classifier, detector, sentence_classifier
from llm.tokenizer import HOW_TO_GET_ONE, Tokenizer, find_recorded, find_tokenizer, load_stored
from llm.tokenizer.template import TokenTemplate
from llm.types import Params

log = logging.getLogger(__name__)


STACKED = re.compile(r"^(backbone|generator)/(encoder|decoder)/layers/")
TABLE = "backbone/embedding/embedding"
OUTPUT_LAYER = ("backbone/output/", "backbone/unembedding/")
_LIMITS = {"layers": 10_000, "bucket_distance": 100_000}  # loops run over these; the rest must fit 31 bits


class Weight(NamedTuple):
    part: tuple[int, ...]
    """The shape of one layer's; or without layers, of the whole."""
    dtype: np.dtype
    parts: Callable[[], Iterator[np.ndarray]]
    layers: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part if self.layers is None else (self.layers, *self.part)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self) -> np.ndarray:
        return np.stack(list(self.parts())).reshape(self.shape)

    def map(self, function: Callable[..., np.ndarray], *others: "Weight", **changes: Any) -> "Weight":
        """Each part becomes `function` of it and of the same part of the `others`."""
        dtype = changes.get("dtype", self.dtype)

        def parts() -> Iterator[np.ndarray]:
            # Unlike a loop's variable, `map` does not keep a part alive while the next is read.
            results = map(function, *(weight.parts() for weight in (self, *others)))
            return map(lambda x: x.astype(dtype, copy=False), results)  # noqa: C417

        return self._replace(parts=parts, **changes)

    @classmethod
    def stack(cls, layers: list["Weight"]) -> "Weight":
        dtypes = {layer.dtype for layer in layers}
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

        def parts() -> Iterator[np.ndarray]:
            return (next(layer.parts()).astype(dtype, copy=False) for layer in layers)

        return cls(layers[0].part, dtype, parts, len(layers))


class Origin(Config):
    """What an imported model needs in order to go back as it came."""

    config: dict[str, Any]
    spellings: dict[str, str]
    """The tensors that its files spelled in another way than our exports do."""


class Description(Config):
    model: ModelConfig
    head: HeadConfig | None = None
    task: TaskConfig | None = None
    """What it was fine-tuned for here."""
    objective: ObjectiveConfig | None = None
    """This and the next three are known only for a model that was trained here."""
    dropout: tuple[float, float, float] | None = None
    languages: tuple[str, ...] = ()
    steps: tuple[int, ...] = ()
    """Several if their weights were averaged."""
    tokenizer: str | None = None
    """Its `stored_name`. Unset: whichever the folder has."""
    fingerprint: str | None = None
    origin: Origin | None = None
    template: TokenTemplate | None = None
    """That of the imported model which it was trained from. Unset: its folder's, or its objective's."""

    @pydantic.model_validator(mode="after")
    def _sizes(self) -> Self:
        if self.model.vocab_size is None:
            raise ValueError("model.vocab_size is missing")
        if self.model.max_positions is None and any(
            s.positions == "learned" for s in self.model.stacks.values()
        ):
            raise ValueError("model.max_positions is missing")
        for key, value in flatten(self.model.model_dump()).items():
            if isinstance(value, int) and value > (limit := _LIMITS.get(key.split(".")[-1], (1 << 31) - 1)):
                raise ValueError(f"{key} is over the limit of {limit:,}")
        return self


class WeightShape(NamedTuple):
    """What a weight must look like."""

    part: tuple[int, ...]
    layers: int | None
    inputs: int
    """How many of the part's axes make a matrix's rows."""


def classifiers(model: ModelConfig, head: HeadConfig | None) -> dict[str, Classifier]:
    """All that may stand beside the backbone and read its states."""
    found = {"sentence": sentence_classifier(model), "detector": detector(model)} if model.stacks else {}
    return found | ({"head": Classifier(model, len(head.labels), head.activation, head.bias)} if head else {})


@functools.lru_cache
def weight_shapes(model: ModelConfig, head: HeadConfig | None = None) -> dict[str, WeightShape]:
    """For the backbone, and for each of the `classifiers`."""
    modules = classifiers(model, head).items()
    named = jax.eval_shape(lambda: {name: each.named_weights(jax.random.key(0)) for name, each in modules})
    found = {}
    for name, leaf in flat({"backbone": transformer.named_shapes(model)} | named).items():
        shape, stacked = leaf.value.shape, leaf.role.stacked
        found[name] = WeightShape(shape[stacked:], shape[0] if stacked else None, leaf.role.inputs)
    return found


@dataclasses.dataclass(frozen=True)
class StoredModel:
    name: str
    """As the user gave it."""
    folder: Path
    description: Description
    weights: dict[str, Weight]
    """By our names, as in `backbone/decoder/layers/mlp/up/kernel`."""
    carried: dict[str, Weight] = dataclasses.field(default_factory=dict)
    """An imported model's tensors that nothing computes with, by their own names."""

    @property
    def config(self) -> ModelConfig:
        return self.description.model

    @property
    def has_output_layer(self) -> bool:
        objective = self.description.objective
        needed = {name for name in weight_shapes(self.config) if name.startswith(OUTPUT_LAYER)}
        return needed <= self.weights.keys() and not (objective and objective.kind == "replaced_token")

    def check_has_a_stack(self) -> None:
        if not self.config.stacks:
            raise UserError(
                f"{self.name} is only word vectors. `llm convert --to word2vec` writes them for other "
                "programs, and init_from starts a model's embeddings from them."
            )

    @property
    def has_imported_tokenizer(self) -> bool:
        """An imported decoder that was given a head has one of ours, with more tokens."""
        return bool(self.description.origin and not self.description.tokenizer)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        name, fingerprint = self.description.tokenizer, self.description.fingerprint
        if name is None:
            found = self._foreign_tokenizer()
            if fingerprint and not (found and found.fingerprint == fingerprint):
                return find_recorded(self.folder, fingerprint) or found
            return found
        tokenizer = load_stored(self.folder, name)
        if fingerprint and tokenizer.fingerprint != fingerprint:
            raise UserError(
                f"The tokenizer in {self.folder} no longer encodes as it did in training. Restore the file, "
                "or install the library versions that the run recorded."
            )
        return tokenizer

    def read_foreign_tokenizer(self) -> Tokenizer | None:
        """Raises if the folder has one that we would not read as transformers does."""
        origin = self.description.origin
        return find_tokenizer(self.folder, origin.config if origin else None)

    def _foreign_tokenizer(self) -> Tokenizer | None:
        try:
            found = self.read_foreign_tokenizer()
        except UserError as error:  # its files can still be copied, and the weights used
            log.warning("%s", error)
            return None
        if found and (ids := found.vocab_size) > (rows := self.config.vocab_size or 0):
            log.warning("The tokenizer of %s has %d ids, but the model only %d.", self.name, ids, rows)
        return found

    def need_tokenizer(self) -> Tokenizer:
        found = self.tokenizer or self.read_foreign_tokenizer()
        if not found:
            raise UserError(f"{self.name} holds no tokenizer that we can read. {HOW_TO_GET_ONE}")
        return found

    def changed(self, weights: dict[str, Weight], **description: Any) -> "StoredModel":
        return StoredModel(
            self.name, self.folder, self.description.replace(**description), weights, self.carried
        )

    def load(self, like: Params) -> Params:
        """Those of its weights that are in `like`, with the type and the sharding that they have there."""
        return nested({name: _place(self.weights[name], each) for name, each in flat(like).items()})


def _place(weight: Weight, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Reads each layer once, and keeps only what this host's devices hold of it."""
    shape, sharding = weight.shape, like.sharding
    indices = set(map(_edges, sharding.addressable_devices_indices_map(shape).values()))
    buffers = {edges: np.empty(sharding.shard_shape(shape), like.dtype) for edges in indices}
    for number, part in enumerate(weight.parts()):
        for edges, buffer in buffers.items():
            index = tuple(slice(*pair) for pair in edges)
            if weight.layers is None:
                buffer[...] = part[index]
            else:  # no mesh splits the layers
                buffer[number] = part[index[1:]]
    return jax.make_array_from_callback(shape, sharding, lambda index: buffers[_edges(index)])


def _edges(index: Any) -> tuple[tuple[int, int], ...]:
    return tuple((each.start, each.stop) for each in index)


def flat(params: Params) -> dict[str, Any]:
    return traverse_util.flatten_dict(params, sep="/")


def nested(params: Mapping[str, Any]) -> Params:
    return traverse_util.unflatten_dict(dict(params), sep="/")
