"""Checksums of arrays, which no mesh or chunking changes. Orbax's files have none over their data.

Each element's bits are mixed with its index, and the results are summed modulo 2**32. The mixing is one to
one, so a change to one element always shows. In a `plain` sum of the bits, which older checkpoints hold,
opposite flips of a bit cancel, and values can change places.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_BUFFER = 1 << 15


def of_tree(tree: Any, plain: bool = False) -> dict[str, int]:
    """Each array's checksum by its path, computed on the devices. All hosts call it."""
    sums = {}
    for path, array in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        sums[name] = _sum(array, plain)
        if jax.default_backend() == "cpu":  # it would run several at once, each with a copy of its array
            sums[name].block_until_ready()
    fetched = jax.device_get(sums)
    return {name: int(fetched[name]) for name in sums}


def of_part(part: np.ndarray, slices: Sequence[slice], shape: Sequence[int], plain: bool = False) -> int:
    """What the part `slices` of an array adds to its checksum. On the host, a little at a time."""
    if plain:
        return int(_bits(part).sum(dtype=np.uint32))
    indices = np.ix_(*(np.arange(each.start, each.stop) for each in slices))
    offsets = [
        index.astype(np.uint32) * stride for index, stride in zip(indices, _index_strides(shape), strict=True)
    ]
    pieces = np.nditer(
        [_bits(part), np.uint32(0), *offsets], ["external_loop", "buffered"], buffersize=_BUFFER
    )
    return sum(int(_mixed_sum(*piece)) for piece in pieces)


@functools.partial(jax.jit, static_argnums=1)
def _sum(array: jax.Array, plain: bool) -> Any:
    """Compiled for one array, as many share a shape, and a CPU would copy a whole tree at once."""
    if plain:
        return _bits(array).sum(dtype=np.uint32)
    strides = enumerate(_index_strides(array.shape))
    offsets = (jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis) * stride for axis, stride in strides)
    return _mixed_sum(_bits(array), *offsets)


def _bits(array: Any) -> Any:
    return array.view(f"uint{8 * array.dtype.itemsize}")


def _index_strides(shape: Sequence[int]) -> list[np.uint32]:
    """What a step along each axis adds to the row-major index, times an odd constant that spreads it."""
    return [np.uint32(0x9E3779B1 * math.prod(shape[axis + 1 :]) % 2**32) for axis in range(len(shape))]


def _mixed_sum(bits: Any, *offsets: Any) -> Any:
    return murmur3_mix(sum(offsets, bits.astype(np.uint32))).sum(dtype=np.uint32)


def murmur3_mix(x: Any) -> Any:
    """MurmurHash3's finalizer, on uint32 in NumPy or JAX. Checksums and dropout masks depend on it."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(multiplier)
    return x ^ (x >> 16)
