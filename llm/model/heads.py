"""What turns hidden states into predictions."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from llm.config.model import ModelConfig
from llm.distributed.sharding import along_length, constrain
from llm.model.layers import Dense, Norm
from llm.model.mlp import ACTIVATIONS
from llm.model.params import apply_mup, param


class Output(nn.Module):
    """The output layer, without its table. Returns the table's input, and the bias."""

    model: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        model = self.model
        assert model.vocab_size
        if model.output_transform:
            stack = model.last
            dense = Dense(
                model, (("width", model.width),), ((None, model.table_width),), stack.bias, name="dense"
            )
            x = Norm(stack, name="norm")(ACTIVATIONS[model.output_activation or stack.activation](dense(x)))
        if model.scale_logits:
            x *= x.shape[-1] ** -0.5
        if model.logit_factor != 1:
            x *= model.logit_factor
        dims = ((None, model.vocab_size),)
        return x, param(self, "bias", dims, nn.initializers.zeros) if model.output_bias else None


class Classifier(nn.Module):
    """A hidden layer if there is an activation, then float32 logits."""

    model: ModelConfig
    classes: int
    activation: str | None
    bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        D = self.model.width
        if self.activation:
            # Or the compiler splits the states by width, like the matrix, and replicates them to get there.
            x = constrain(x, *("batch", "length")[: x.ndim - 1], None)
            x = Dense(self.model, (("width", D),), ((None, D),), True, name="hidden")(x)
            x = along_length(x, *("batch", "length")[: x.ndim - 1], None)
            x = (ACTIVATIONS | {"tanh": jnp.tanh})[self.activation](x)
        out = Dense(self.model, (("width", D),), ((None, self.classes),), self.bias, name="out")
        return out(x.astype(jnp.float32))

    @nn.nowrap
    def named_weights(self, key: jax.Array) -> Any:
        named = self.init(key, jnp.zeros((1, self.model.width)))["params"]
        return apply_mup(self.model, named, readout=("out", "kernel"))


def sentence_classifier(model: ModelConfig) -> Classifier:
    """Whether a row's second half follows its first."""
    return Classifier(model, 2, "tanh")


def detector(model: ModelConfig) -> Classifier:
    """Whether a token was replaced."""
    return Classifier(model, 1, model.last.activation)
