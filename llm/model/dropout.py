"""Dropout. A mask is a hash of the key and of each element's coordinates, so it is the same on every mesh.

Each row of a mask and each column gets a well-mixed seed, and an element mixes the two. That takes six
integer operations, where Threefry takes about 120, and a fused attention kernel can do it a tile at a time.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from llm.checksums import murmur3_mix
from llm.distributed import sharding
from llm.model.remat import as_stored

Generator = Literal["hash", "threefry"]


@dataclasses.dataclass(frozen=True)
class DropoutRate:
    """The probability of dropping, and what draws the mask."""

    probability: float = 0.0
    generator: Generator = "hash"

    def __bool__(self) -> bool:
        return self.probability > 0


class Dropout(NamedTuple):
    """A model's rates: on sublayers' outputs and embeddings, on attention's probabilities, and in the MLP."""

    residual: DropoutRate = DropoutRate()
    attention: DropoutRate = DropoutRate()
    activation: DropoutRate = DropoutRate()

    @classmethod
    def of(cls, *probabilities: float, generator: Generator = "hash") -> "Dropout":
        return cls(*(DropoutRate(probability, generator) for probability in probabilities))


def seeds(key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """One for each row of a mask of this shape, and one for each column. Its first axis is the batch."""
    first, second = jax.random.key_data(key)[:2]
    rows = murmur3_mix(murmur3_mix(first + sharding.sequence_indices(shape[0]).astype(jnp.uint32)) ^ second)
    for length in shape[1:-1]:
        rows = murmur3_mix(rows[..., None] + jnp.arange(length, dtype=jnp.uint32))
    return rows, murmur3_mix(murmur3_mix(second + jnp.arange(shape[-1], dtype=jnp.uint32)) + first)


def keep_mask(row_seeds: jax.Array, column_seeds: jax.Array, probability: float) -> jax.Array:
    """The mask of what is kept, for seeds that broadcast against each other."""
    x = (row_seeds ^ column_seeds) * np.uint32(0x85EBCA6B)
    return (x ^ x >> 15) * np.uint32(0xC2B2AE35) >= np.uint32(probability * 2**32)


def drop(x: jax.Array, rate: DropoutRate) -> jax.Array:
    """Dropout in a module. Its key depends on the name that Flax gives it, and stored runs on that key."""
    return apply_dropout(x, nn.Dropout(rate.probability).make_rng("dropout"), rate) if rate else x


def apply_dropout(x: jax.Array, key: jax.Array, rate: DropoutRate) -> jax.Array:
    """Dropout with an explicit key."""
    probability = rate.probability
    if rate.generator == "threefry":
        return jnp.where(jax.random.bernoulli(key, 1 - probability, x.shape), x / (1 - probability), 0)
    return _masked(x, *seeds(key, x.shape), probability)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _masked(x: jax.Array, rows: jax.Array, columns: jax.Array, probability: float) -> jax.Array:
    """The backward pass draws the mask again, which costs less than storing it."""
    return jnp.where(keep_mask(rows[..., None], columns, probability), x / (1 - probability), 0)


def _masked_forward(x: jax.Array, rows: jax.Array, columns: jax.Array, probability: float) -> Any:
    return _masked(x, rows, columns, probability), (rows, columns)


def _masked_backward(probability: float, seeds: tuple[jax.Array, jax.Array], d_y: jax.Array) -> Any:
    rows, columns = seeds
    return _masked(d_y, as_stored(rows), columns, probability), None, None


_masked.defvjp(_masked_forward, _masked_backward)
