"""Matmuls: the general ones, a linear layer's in mixed precision, and a linear layer's in FP8."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from llm.distributed.sharding import sum_dtype
from llm.model import cpu


@cpu.replaced_by(cpu.matmul)
def matmul(a_NI: jax.Array, b_IO: jax.Array, dtype: Any = None) -> jax.Array:
    """`a_NI @ b_IO`. The two may have the same batch axes before these."""
    return jnp.matmul(a_NI, b_IO, preferred_element_type=dtype)


@cpu.replaced_by(cpu.transposed_matmul)
def transposed_matmul(a_NI: jax.Array, b_NO: jax.Array, dtype: Any = None) -> jax.Array:
    """`a_NI.mT @ b_NO`, as in a weight's gradient."""
    return jnp.einsum("...ni,...no->...io", a_NI, b_NO, preferred_element_type=dtype)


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
    cast_IO = kernel_IO.astype(x.dtype)
    return x @ cast_IO, (x, cast_IO)


def _float32_backward(factors: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, cast_IO = factors
    token_axes = tuple(range(x.ndim - 1))
    d_x = jnp.einsum("...o,io->...i", d_y, cast_IO)
    return d_x, jnp.tensordot(x, d_y, (token_axes, token_axes), preferred_element_type=jnp.float32)


_with_float32_gradient.defvjp(_cast_forward, _float32_backward)


def fp8_project(x: jax.Array, kernel_IO: jax.Array) -> jax.Array:
    """A linear layer's matmul in FP8, with a result in the type of `x`."""
    return fp8_matmul(x, kernel_IO.astype(sum_dtype(x.dtype)))


@jax.custom_vjp
def fp8_matmul(x: jax.Array, kernel_IO: jax.Array) -> jax.Array:
    """FP8 matmul (Micikevicius et al. 2022): E4M3 factors, and E5M2 gradients for their wider range.

    Each array is scaled by its own largest value (current scaling), so there is no state and no checkpoint
    changes. The kernel has the type in which devices sum its gradient.
    """
    return _fp8_forward(x, kernel_IO)[0]


class _Quantised(NamedTuple):
    values: jax.Array
    scale: jax.Array


def _quantise(x: jax.Array, dtype: Any) -> _Quantised:
    limit = float(jnp.finfo(dtype).max)
    x = x.astype(jnp.float32)
    # A power of two, which is exact in every type.
    scale = jnp.exp2(jnp.ceil(jnp.log2(jnp.maximum(jnp.abs(x).max(), 1e-20) / limit))).astype(jnp.bfloat16)
    return _Quantised(jnp.clip(x / scale, -limit, limit).astype(dtype), scale)


def _fp8_einsum(axes: str, a: _Quantised, b: _Quantised, dtype: Any) -> jax.Array:
    # XLA finds this pattern, and hands the bytes and the two scales to cuBLASLt.
    return jnp.einsum(axes, *(x.values.astype(dtype) * x.scale.astype(dtype) for x in (a, b)))


def _fp8_forward(x: jax.Array, kernel_IO: jax.Array) -> tuple[jax.Array, tuple[_Quantised, _Quantised]]:
    left = _quantise(x, jnp.float8_e4m3fn)
    right = _quantise(kernel_IO, jnp.float8_e4m3fn)
    # Without the barrier XLA hands cuBLASLt a GELU that follows too, and then fails to compile that.
    return jax.lax.optimization_barrier(_fp8_einsum("...i,io->...o", left, right, x.dtype)), (left, right)


def _fp8_backward(factors: tuple[_Quantised, _Quantised], d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel_IO = factors
    gradient = _quantise(d_y, jnp.float8_e5m2)
    return (
        _fp8_einsum("...o,io->...i", gradient, kernel_IO, d_y.dtype),
        _fp8_einsum("...i,...o->io", x, gradient, sum_dtype(d_y.dtype)),
    )


fp8_matmul.defvjp(_fp8_forward, _fp8_backward)
