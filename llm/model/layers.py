"""Projections, norms and the MLP."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from llm.config.model import Execution, ModelConfig, StackConfig
from llm.distributed.sharding import on_cpu, on_one_cpu, scatter_residual, shard_count
from llm.model import matmul
from llm.model.params import Dims, param
from llm.model.remat import as_stored
from llm.types import Params


def matmul_precision(execution: Execution) -> contextlib.AbstractContextManager[Any]:
    """To trace under. By default a GPU rounds a float32 matmul's factors to TF32, and a TPU to bfloat16."""
    if execution.dtype == "float32" and not on_cpu():
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def kernel_init(model: ModelConfig, inputs: int, writers: int = 1, gain: float = 1.0) -> Callable[..., Any]:
    stds = {
        "scaled": model.init_std * writers**-0.5,  # GPT-2 §2.3
        "normal": model.init_std,
        "fan_in": gain * inputs**-0.5,
    }
    return nn.initializers.normal(stds[model.init])


class Dense(nn.Module):
    """Maps the last axes of its argument, `inputs`, to `outputs`, in the argument's type."""

    model: ModelConfig
    inputs: Dims
    outputs: Dims
    bias: bool
    writers: int = 1
    """How many layers like this one write to the same residual stream."""
    gain: float = 1.0
    """Multiplies a fan-in initialisation."""
    fp8: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        rows = x.shape[: -len(self.inputs)]
        size = math.prod(length for _, length in self.inputs)
        init = kernel_init(self.model, size, self.writers, self.gain)
        kernel = param(self, "kernel", self.inputs + self.outputs, init, len(self.inputs))
        # Rows and a length that are both split cannot become one axis without moving them.
        flat = rows if shard_count("stream_length") > 1 else (-1,)
        x = x.reshape(*flat, size)
        y = (matmul.fp8_project if self.fp8 else matmul.project)(x, kernel.reshape(size, -1))
        adapter: Params | None = self.get_variable("params", "adapter")
        if adapter:  # LoRA's, kept apart from a frozen kernel
            y += x @ adapter["a"].astype(x.dtype) @ adapter["b"].astype(x.dtype)
        if self.outputs[0][0] == "width":  # before the bias, so that the sum is a reduce-scatter
            y = scatter_residual(y)
        if self.bias:
            # Too small to be worth gathering, so not split by width.
            dims = tuple((None if axis == "width" else axis, length) for axis, length in self.outputs)
            y = add_bias(y, param(self, "bias", dims, nn.initializers.zeros).reshape(-1))
        return y.reshape(*rows, *(length for _, length in self.outputs))


def add_residual(x_BTD: jax.Array, y_BTD: jax.Array) -> jax.Array:
    """As matrices where the mesh allows. cuBLASLt then adds `x` to a matmul's result without a copy of it."""
    if shard_count("length") * shard_count("heads") > 1:
        return x_BTD + y_BTD
    return (x_BTD.reshape(-1, x_BTD.shape[-1]) + y_BTD.reshape(-1, x_BTD.shape[-1])).reshape(x_BTD.shape)


def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    # Broadcast before the cast, or a GPU would sum the gradient over all tokens in bfloat16.
    return x + jnp.broadcast_to(bias, x.shape).astype(x.dtype)


class Norm(nn.Module):
    config: StackConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dims, centred = ((None, x.shape[-1]),), self.config.norm == "layer"
        scale = param(self, "scale", dims, nn.initializers.ones)
        bias = param(self, "bias", dims, nn.initializers.zeros) if centred and self.config.bias else None
        # One CPU has the input in its cache, and autodiff's backward pass has less arithmetic.
        normalise = jax.checkpoint(_normalise, static_argnums=(3, 4)) if on_one_cpu() else _fused_normalise
        return normalise(x, scale, bias, centred, self.config.norm_epsilon)


def _normalise(
    x: jax.Array, scale: jax.Array, bias: jax.Array | None, centred: bool, epsilon: float
) -> jax.Array:
    """LayerNorm, or if not `centred` RMSNorm, in float32."""
    y = x.astype(jnp.float32)
    if centred:
        y -= y.mean(-1, keepdims=True)
    y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon) * scale
    return (y if bias is None else y + bias).astype(x.dtype)


def _normalise_forward(x: jax.Array, scale: jax.Array, bias: jax.Array | None, *settings: Any) -> Any:
    return _normalise(x, scale, bias, *settings), (x, scale, bias)


def _normalise_backward(centred: bool, epsilon: float, inputs: Any, d_y: jax.Array) -> tuple[Any, ...]:
    """In two passes over memory: no mean over the features depends on another."""
    x, scale, bias = inputs
    dtype, tokens = x.dtype, tuple(range(x.ndim - 1))
    mean = functools.partial(jnp.mean, axis=-1, keepdims=True)
    x = as_stored(x)
    x, first, d_y = (each.astype(jnp.float32) for each in (x, x[..., :1], d_y))
    d_unit = d_y * scale
    if centred:
        x -= first  # a value near the mean, so that little cancels below
        centre, d_centre = mean(x), mean(d_unit)
        variance = jnp.maximum(mean(x * x) - centre * centre, 0)
        covariance = mean(x * d_unit) - centre * d_centre
        x, d_unit = x - centre, d_unit - d_centre
    else:
        variance, covariance = mean(x * x), mean(x * d_unit)
    factor = jax.lax.rsqrt(variance + epsilon)
    unit = x * factor
    d_x = (d_unit - unit * (covariance * factor)) * factor
    return d_x.astype(dtype), (d_y * unit).sum(tokens), None if bias is None else d_y.sum(tokens)


_fused_normalise = jax.custom_vjp(_normalise, nondiff_argnums=(3, 4))
_fused_normalise.defvjp(_normalise_forward, _normalise_backward)
