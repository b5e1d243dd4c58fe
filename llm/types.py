"""The values that pass between data, models, objectives and the loop. Named tuples, so JAX pytrees.

A suffix gives an array's shape, as in `x_BTD`:

    B  rows               T  query positions    S  key positions     N  tokens (B and T together)
    D  model width        F  MLP width          V  vocabulary        L  layers
    H  query heads        G  key/value heads    K  head width        M  microbatches
    P  predicted places   R  distances
"""

import dataclasses
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

Array = Any  # NumPy on the host, JAX on a device
Params = dict[str, Any]  # nested plain dicts of arrays


class Tokens(NamedTuple):
    """What a stack reads. Each is (B, T), int32."""

    ids: Array
    positions: Array
    segments: Array | None = None
    """Tokens attend within their segment; 0 is padding. None: the row is one segment."""
    types: Array | None = None
    """Which sentence, or language, each token belongs to. None: all 0."""
    ranks: Array | None = None
    """A token sees those whose rank is not above its own. None: in a decoder those that are not after it,
    and in an encoder all."""


class Batch(NamedTuple):
    """What an objective makes of some rows. Every array has the rows as its first axis."""

    tokens: Tokens
    """The input of the model's last stack."""
    targets: Array
    weights: dict[str, Array]
    """For each term of the loss, how much each target counts. Their sum is the term's denominator."""
    source: Tokens | None = None
    """The encoder's input, in an encoder-decoder."""
    places: Array | None = None
    """(B, P): where in `tokens` each target is predicted. None: one target at every place."""
    extras: dict[str, Array] | None = None
    """Whatever else the loss needs."""


class Mean(NamedTuple):
    """A mean kept as a fraction, so that parts of any size add up exactly."""

    total: Array
    weight: Array


class Losses(NamedTuple):
    terms: dict[str, Mean]
    """Summed to make the loss. Named, and weighted, as in `Batch.weights`."""
    reports: dict[str, Mean]
    """Only logged. One named `token_loss` is the validation loss, in place of the sum of the terms."""


@dataclasses.dataclass(frozen=True)
class ParamInfo:
    """What an optimizer must know of a weight, since stacking the layers makes a bias a matrix too."""

    stacked: bool
    """Its first axis is the layers."""
    inputs: int
    """How many of the other axes make the matrix's rows; 0 for a bias or a gain."""
    growth: float = 1.0
    """Under muP, of a hidden matrix: how many times as wide it is as in the base model."""
    multiplier: float = 1.0
    """Under muP: a constant that is part of the stored weight, and so of its steps."""


class Trainable(Protocol):
    """All that the training loop knows of a model and its task."""

    def batch(self, rows: Any) -> Batch:
        """On the host, in NumPy."""

    def flops(self, batch: Batch) -> int:
        """The useful work of training on `batch`."""

    def shapes(self, mesh: Any) -> Params:
        """The shapes and shardings of what `init` returns."""

    def param_infos(self) -> Params:
        """A `ParamInfo` for each weight that trains. The backbone, or a head, that is left out is frozen."""

    def dtypes(self) -> Params:
        """For each weight, the narrowest type that it can be rounded to without changing the loss."""

    def precision(self) -> AbstractContextManager[Any]:
        """The precision of matmuls, for tracing a step."""

    @property
    def separable(self) -> bool:
        """Whether the losses of a microbatch's parts, inside `sharding.per_replica`, add up to its own."""

    def init(self, key: Array) -> Params:
        """The Transformer's weights are under "backbone", and any heads beside it."""

    def loss(self, params: Params, batch: Batch, key: Array | None) -> Losses:
        """Without a key it evaluates: no dropout, and no regularising terms."""
