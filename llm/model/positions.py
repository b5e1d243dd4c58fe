"""The arithmetic of positions. Learned ones are an `Embedding` that the stack owns."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from llm.config.model import StackConfig


def _frequencies(width: int, base: float) -> np.ndarray:
    half = width // 2
    return base ** (-np.arange(half) / half)


def _rotary_frequencies(width: int, config: StackConfig) -> np.ndarray:
    frequencies, scaling = _frequencies(width, config.rotary_base), config.rotary_scaling
    if scaling is None:
        return frequencies
    if not (scaling.trained_positions and scaling.slow_turns and scaling.fast_turns):
        return frequencies / scaling.factor
    turns = frequencies * scaling.trained_positions / (2 * math.pi)
    if scaling.kind == "ramp":
        stretched = np.interp(turns, [scaling.slow_turns, scaling.fast_turns], [1, 0])
    else:  # Peng et al. 2023, §3.2, with the edges rounded outwards to whole pairs, as in the released code
        first, last = (
            width / 2 * math.log(turns[0] / edge, config.rotary_base)
            for edge in (scaling.fast_turns, scaling.slow_turns)
        )
        first, last = max(math.floor(first), 0), min(math.ceil(last), width - 1)
        stretched = np.clip((np.arange(len(turns)) - first) / (last - first or 1), 0, 1)
    return frequencies * (1 - stretched + stretched / scaling.factor)


def rotate(x_BTHK: jax.Array, positions_BT: jax.Array, config: StackConfig) -> jax.Array:
    """Su et al. 2021. Pairs feature i with feature i + K/2, as released Llama weights do in transformers."""
    width = config.rotated(x_BTHK.shape[-1])
    gain = config.rotary_scaling.gain if config.rotary_scaling else 1
    angles = positions_BT[:, :, None, None] * _rotary_frequencies(width, config).astype(np.float32)
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    first, second, rest = jnp.split(x_BTHK.astype(jnp.float32), [width // 2, width], axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([*rotated, rest], -1).astype(x_BTHK.dtype)


def sinusoids(positions: jax.Array, width: int) -> jax.Array:
    """Vaswani et al. 2017, §3.5, with all the sines before the cosines, as released models have them."""
    angles = positions[..., None] * _frequencies(width, 10000.0).astype(np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


def buckets(distances: jax.Array, count: int, farthest: int, both_ways: bool) -> jax.Array:
    """T5's: one for each short distance, then logarithmic up to `farthest`. Keys after the query are < 0."""
    count //= 2 if both_ways else 1
    exact = count // 2
    # Looked up, so that no device rounds a logarithm across an edge.
    table = [
        min(count - 1, exact + int(math.log(r / exact) / math.log(farthest / exact) * (count - exact) + 1e-9))
        if r >= exact
        else r
        for r in range(farthest + 1)
    ]
    bucket = jnp.asarray(table)[jnp.clip(abs(distances) if both_ways else distances, 0, farthest)]
    return bucket + count * (distances < 0) if both_ways else bucket


class Distances(NamedTuple):
    """From queries back to keys. What depends on a distance is computed once for each, then spread."""

    values_R: jax.Array
    """They fall by one at a time."""
    keys: int
    positions: tuple[jax.Array, jax.Array] | tuple[None, None] = (None, None)
    """Of the queries and of the keys. Without them, each are consecutive, and no lookup is needed."""

    @classmethod
    def consecutive(cls, queries: int, keys: int, offset: int | jax.Array, causal: bool) -> "Distances":
        """The first query is at key `offset`. A causal mask hides the negative ones, so they are left out."""
        count = keys if causal else queries + keys - 1
        return cls(offset + queries - 1 - jnp.arange(count), keys)

    @classmethod
    def between(cls, queries_BT: jax.Array, keys_BS: jax.Array) -> "Distances":
        """For any positions that are less than S apart."""
        S = keys_BS.shape[1]
        return cls(jnp.arange(S - 1, -S, -1), S, (queries_BT, keys_BS))


def skew(x_BHTR: jax.Array, keys: int) -> jax.Array:
    """(B, H, T, S), from a value for each query and distance, which start at the last query's farthest.

    Read with rows one shorter, each row starts one place further left (Dai et al. 2019, appendix B).
    """
    B, H, T, R = x_BHTR.shape
    flat = jnp.pad(x_BHTR, ((0, 0), (0, 0), (0, 0), (0, T + keys - R))).reshape(B, H, -1)
    return flat[..., T - 1 : T - 1 + T * (T + keys - 1)].reshape(B, H, T, -1)[..., :keys]
