"""Matrix products whose gradients are quick on a CPU too.

XLA's fast CPU kernel sums only over its left factor's last axis. A weight's gradient sums over the first.

Matrix products of 8-bit floats (Micikevicius et al. 2022).

Each array is scaled by its own largest value, so nothing is remembered and no checkpoint changes.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from llm.distributed.sharding import on_one_cpu, sum_dtype

KEPT = "kept"  # names an array that costs more to make again than to keep


def saves_matmuls(primitive: Any, *_: Any, **settings: Any) -> bool:
    """What a checkpoint keeps: products, `KEPT` arrays, and the comparison that draws a dropout mask."""
    return primitive.name in ("dot_general", "lt") or (primitive.name == "name" and settings["name"] == KEPT)


def summed_over_rows(a_NI: jax.Array, b_NO: jax.Array, dtype: Any = None) -> jax.Array:
    """`a_NI.mT @ b_NO`. A CPU transposes the narrower one in memory."""
    if not on_one_cpu():
        return jnp.einsum("...ni,...no->...io", a_NI, b_NO, preferred_element_type=dtype)
    if a_NI.shape[-1] > b_NO.shape[-1]:
        return jax.lax.optimization_barrier(summed_over_rows(b_NO, a_NI, dtype)).mT
    return _plain(jax.lax.optimization_barrier(a_NI.mT), b_NO, dtype)


def project(x: jax.Array, kernel_IO: jax.Array) -> jax.Array:
    """A linear layer's matmul, in the type of `x`."""
    if sum_dtype(x.dtype) != x.dtype:
        return _with_float32_gradient(x, kernel_IO.astype(jnp.float32))
    return matmul(x, kernel_IO.astype(x.dtype))


@jax.custom_vjp
def _with_float32_gradient(x: jax.Array, kernel_IO: jax.Array) -> jax.Array:
    """The kernel still travels in the type of `x`, but devices sum its gradient before any rounding."""
    return _cast_forward(x, kernel_IO)[0]


def _cast_forward(x: jax.Array, kernel_IO: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    narrow_IO = kernel_IO.astype(x.dtype)
    return x @ narrow_IO, (x, narrow_IO)


def _float32_backward(factors: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, narrow_IO = factors
    rows = tuple(range(x.ndim - 1))
    d_x = jnp.einsum("...o,io->...i", d_y, narrow_IO)
    return d_x, jnp.tensordot(x, d_y, (rows, rows), preferred_element_type=jnp.float32)


_with_float32_gradient.defvjp(_cast_forward, _float32_backward)


def matmul(a_NI: jax.Array, b_IO: jax.Array, dtype: Any = None) -> jax.Array:
    """The two may have the same axes before these."""
    return (_matmul if on_one_cpu() else _plain)(a_NI, b_IO, dtype)


def _plain(a_NI: jax.Array, b_IO: jax.Array, dtype: Any) -> jax.Array:
    return jnp.matmul(a_NI, b_IO, preferred_element_type=dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(a_NI: jax.Array, b_IO: jax.Array, dtype: Any) -> jax.Array:
    return _plain(a_NI, b_IO, dtype)


def _backward(_: Any, factors: tuple[jax.Array, jax.Array], d_NO: jax.Array) -> tuple[jax.Array, jax.Array]:
    a_NI, b_IO = factors
    return (d_NO @ b_IO.mT).astype(a_NI.dtype), summed_over_rows(a_NI, d_NO).astype(b_IO.dtype)


_matmul.defvjp(lambda a, b, dtype: (_plain(a, b, dtype), (a, b)), _backward)


class _Scaled(NamedTuple):
    values: jax.Array
    scale: jax.Array


def _rounded(x: jax.Array, dtype: Any) -> _Scaled:
    limit, x = float(jnp.finfo(dtype).max), x.astype(jnp.float32)
    # A power of two, which is exact in every type.
    scale = jnp.exp2(jnp.ceil(jnp.log2(jnp.maximum(jnp.abs(x).max(), 1e-20) / limit))).astype(jnp.bfloat16)
    return _Scaled(jnp.clip(x / scale, -limit, limit).astype(dtype), scale)


def _product(axes: str, a: _Scaled, b: _Scaled, dtype: Any) -> jax.Array:
    # XLA finds this pattern, and hands the bytes and the two scales to cuBLASLt.
    return jnp.einsum(axes, *(x.values.astype(dtype) * x.scale.astype(dtype) for x in (a, b)))


def fp8_project(x: jax.Array, kernel_IO: jax.Array) -> jax.Array:
    """A linear layer's matmul, with a result in the type of `x`."""
    return fp8_matmul(x, kernel_IO.astype(sum_dtype(x.dtype)))


@jax.custom_vjp
def fp8_matmul(x: jax.Array, kernel_IO: jax.Array) -> jax.Array:
    """`x @ kernel_IO`. Gradients take the 8-bit type with the wider range.

    The kernel has the type in which devices sum its gradient.
    """
    return _fp8_forward(x, kernel_IO)[0]


def _fp8_forward(x: jax.Array, kernel_IO: jax.Array) -> tuple[jax.Array, tuple[_Scaled, _Scaled]]:
    left, right = _rounded(x, jnp.float8_e4m3fn), _rounded(kernel_IO, jnp.float8_e4m3fn)
    # Without the barrier XLA hands cuBLASLt a GELU that follows too, and then fails to compile that.
    return jax.lax.optimization_barrier(_product("...i,io->...o", left, right, x.dtype)), (left, right)


def _fp8_backward(factors: tuple[_Scaled, _Scaled], d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, kernel_IO), gradient = factors, _rounded(d_y, jnp.float8_e5m2)
    return (
        _product("...o,io->...i", gradient, kernel_IO, d_y.dtype),
        _product("...i,...o->io", x, gradient, sum_dtype(d_y.dtype)),
    )


fp8_matmul.defvjp(_fp8_forward, _fp8_backward)
