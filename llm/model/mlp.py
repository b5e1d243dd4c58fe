"""The MLP, plain or gated (GLU)."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from llm.config.model import ModelConfig, StackConfig
from llm.distributed.sharding import constrain
from llm.model.dropout import Rate, drop
from llm.model.layers import Dense, Norm
from llm.model.remat import recomputed

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "relu_squared": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
}


class MLP(nn.Module):
    model: ModelConfig
    config: StackConfig
    dropout: Rate
    inner_norm: bool = False
    fp8: bool = False

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        model, config = self.model, self.config
        outer, inner = (("width", model.width),), (("mlp", model.mlp_width(config)),)
        activation = recomputed(ACTIVATIONS[config.activation])
        dense = functools.partial(Dense, model, bias=config.bias, fp8=self.fp8)
        h_BTF = dense(outer, inner, name="up")(x_BTD)
        if config.gated:
            h_BTF *= activation(dense(outer, inner, name="gate")(x_BTD))
        else:
            h_BTF = activation(h_BTF)
        h_BTF = drop(constrain(h_BTF, "batch", "length", "mlp"), self.dropout)
        if self.inner_norm:
            h_BTF = Norm(config, name="norm")(h_BTF)
        return dense(inner, outer, writers=2 * config.layers, name="down")(h_BTF)
