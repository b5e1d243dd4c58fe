"""The Evolved Transformer's cells (So et al. 2019, Figure 3). Convolutions stay inside a segment."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from llm.config.model import ModelConfig
from llm.model.attention import AttentionContext
from llm.model.block import Block
from llm.model.dropout import drop
from llm.model.layers import Dense, Norm
from llm.model.mask import Mask
from llm.model.params import param


def _neighbours(x_BTD: jax.Array, size: int, mask: Mask) -> list[jax.Array]:
    """`size` shifted copies: those up to each token if the mask is causal, else those around it."""
    T, before = x_BTD.shape[1], size - 1 if mask.causal else size // 2
    edges = ((0, 0), (before, size - 1 - before))
    padded = jnp.pad(x_BTD, (*edges, (0, 0)))
    copies = [padded[:, n : n + T] for n in range(size)]
    if (own_BT := mask.query_segments) is None:
        return copies
    segments = jnp.pad(own_BT, edges)
    return [jnp.where((segments[:, n : n + T] == own_BT)[..., None], x, 0) for n, x in enumerate(copies)]


def _widened(x: jax.Array, width: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, width - x.shape[-1])))


class Separable(nn.Module):
    """A convolution of each channel, then a projection."""

    model: ModelConfig
    size: int
    width: int
    bias: bool

    @nn.compact
    def __call__(self, x_BTD: jax.Array, context: AttentionContext) -> jax.Array:
        inputs = (("width", x_BTD.shape[-1]),)
        init = nn.initializers.normal(self.size**-0.5)
        taps = param(self, "depthwise", ((None, self.size), (None, x_BTD.shape[-1])), init, inputs=1)
        if context.cached is None:
            copies = _neighbours(x_BTD, self.size, context.mask)
        else:
            copies = [*jnp.split(self.get_variable("cache", "recent"), self.size - 1, axis=1), x_BTD]
        if context.room:
            self.put_variable("cache", "recent", jnp.stack([x[:, -1] for x in copies[1:]], axis=1))
        y_BTD = sum(x * tap for x, tap in zip(copies, taps, strict=True))
        project = Dense(self.model, inputs, (("mlp", self.width),), self.bias, name="pointwise")
        return project(jnp.asarray(y_BTD, x_BTD.dtype))


class Cell(Block):
    """An encoder's cell, or given a `source`, a decoder's."""

    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, context: AttentionContext, source: AttentionContext | None
    ) -> jax.Array:
        if source is None:
            return self._encoder_cell(x_BTD, context)
        return self._decoder_cell(x_BTD, context, source)

    @nn.nowrap
    def _encoder_cell(self, x_BTD: jax.Array, context: AttentionContext) -> jax.Array:
        model, config, D, F = self.model, self.config, self.model.width, self.model.mlp_width(self.config)

        def dense(name: str, width: int, *taps: tuple[None, int]) -> Dense:
            return Dense(model, (*taps, ("width", D)), (("mlp", width),), config.bias, name=name)

        def gate(h_BTD: jax.Array) -> jax.Array:
            return dense("gated", D)(h_BTD) * jax.nn.sigmoid(dense("gate", D)(h_BTD))

        def convolve(h_BTD: jax.Array) -> jax.Array:
            left = jax.nn.relu(dense("left", F)(h_BTD))
            right = dense("right", D // 2, (None, 3))(jnp.stack(_neighbours(h_BTD, 3, context.mask), 2))
            joined = self._joined(left, jax.nn.relu(right))
            return _widened(Separable(model, 9, D // 2, config.bias, name="merge")(joined, context), D)

        x_BTD = self.residual("gate_norm", x_BTD, gate)
        x_BTD = self.residual("convolution_norm", x_BTD, convolve)
        x_BTD = self.residual("attention_norm", x_BTD, lambda h: self.attention("attention")(h, context))
        return self.residual("mlp_norm", x_BTD, self.mlp(config))

    @nn.nowrap
    def _decoder_cell(
        self, x_BTD: jax.Array, context: AttentionContext, source: AttentionContext
    ) -> jax.Array:
        model, config, D = self.model, self.config, self.model.width

        def separable(name: str, size: int, width: int, h: jax.Array) -> jax.Array:
            return Separable(model, size, width, config.bias, name=name)(h, context)

        def convolve(h_BTD: jax.Array) -> jax.Array:
            left, right = (
                jax.nn.relu(separable("left", 11, 2 * D, h_BTD)),
                separable("right", 7, D // 2, h_BTD),
            )
            return separable("merge", 7, D, self._joined(left, right))

        x_BTD = self.residual(
            "wide_norm",
            x_BTD,
            lambda h: self.attention("wide_attention", model.wide_heads(config))(h, context),
            lambda h: self.attention("first_cross_attention")(h, source),
        )
        x_BTD = self.residual("convolution_norm", x_BTD, convolve)
        x_BTD = self.residual("attention_norm", x_BTD, lambda h: self.attention("attention")(h, context))
        x_BTD = self.residual(
            "cross_attention_norm", x_BTD, lambda h: self.attention("cross_attention")(h, source)
        )
        return self.residual("mlp_norm", x_BTD, self.mlp(config.replace(activation="silu"), inner_norm=True))

    @nn.nowrap
    def _joined(self, left: jax.Array, right: jax.Array) -> jax.Array:
        left, right = (drop(x, self.dropout.residual) for x in (left, right))
        return Norm(self.config, name="merge_norm")(left + _widened(right, left.shape[-1]))
