"""Blocks that carry a state along the row, in place of attention. The gates are those of PyTorch's cells."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from llm.config.model import GATES, ModelConfig, StackConfig
from llm.distributed.sharding import constrain
from llm.errors import UserError
from llm.model.attention import AttentionContext
from llm.model.block import Block
from llm.model.layers import Dense, add_bias, kernel_init
from llm.model.params import param

State = tuple[jax.Array, ...]  # each (B, D), in float32; the first is the output

# A cell gets what the input adds to each of its gates, and what its last output does: (gates, B, D).


def _elman(x: jax.Array, h: jax.Array, state: State) -> State:
    return (jnp.tanh(x[0] + h[0]),)


def _gru(x: jax.Array, h: jax.Array, state: State) -> State:
    reset, update = jax.nn.sigmoid(x[:2] + h[:2])
    return (update * state[0] + (1 - update) * jnp.tanh(x[2] + reset * h[2]),)


def _lstm(x: jax.Array, h: jax.Array, state: State) -> State:
    write, keep, candidate, read = x + h
    cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(candidate)
    return jax.nn.sigmoid(read) * jnp.tanh(cell), cell


_CELLS = {"elman": (_elman, 1), "gru": (_gru, 1), "lstm": (_lstm, 2)}  # with the arrays in a state


class Recurrence(nn.Module):
    """The state is 0 wherever a segment opens. While decoding, it is in the block's "cache" collection."""

    model: ModelConfig
    config: StackConfig

    @nn.compact
    def __call__(self, x_BTND: jax.Array, context: AttentionContext) -> jax.Array:
        (B, T, N, D), dtype, (cell, arrays) = x_BTND.shape, x_BTND.dtype, _CELLS[self.config.block]
        dims = ("width", D), (None, N), ("mlp", D)
        kernel = param(self, "kernel", dims, kernel_init(self.model, D), inputs=1)
        bias = param(self, "bias", dims[1:], nn.initializers.zeros) if self.config.bias else None
        # Each device gets the whole matrix and whole rows, so that no step waits for a collective.
        kernel, x_BTND = constrain(kernel.astype(dtype), *[None] * 3), constrain(x_BTND, "batch", *[None] * 3)

        def step(state: State, inputs: tuple[jax.Array, jax.Array]) -> tuple[State, jax.Array]:
            x_BND, goes_on_B = inputs
            state = tuple(constrain(jnp.where(goes_on_B[:, None], x, 0), "batch", None) for x in state)
            h_BND = (state[0].astype(dtype) @ kernel.reshape(D, -1)).reshape(B, N, D).astype(jnp.float32)
            h_BND = h_BND if bias is None else add_bias(h_BND, constrain(bias, None, None))
            state = cell(x_BND.astype(jnp.float32).swapaxes(0, 1), h_BND.swapaxes(0, 1), state)
            return state, state[0].astype(dtype)

        goes_on_BT = jnp.ones((B, T), bool)
        if (segments_BT := context.mask.query_segments) is not None:
            goes_on_BT = goes_on_BT.at[:, 1:].set(segments_BT[:, 1:] == segments_BT[:, :-1])
        state = (jnp.zeros((B, D)),) * arrays
        if context.cached is not None:
            state = tuple(jnp.unstack(self.get_variable("cache", "state"), axis=1))
        state, y_TBD = jax.lax.scan(
            step, state, (x_BTND.swapaxes(0, 1), constrain(goes_on_BT, "batch", None).T)
        )
        if context.room:
            self.put_variable("cache", "state", jnp.stack(state, axis=1))
        return constrain(y_TBD.swapaxes(0, 1), "batch", None, None)


class Recurrent(Block):
    """One cell, as wide as the model, with the norm and the residual sum of any sublayer."""

    @nn.compact
    def __call__(
        self, x_BTD: jax.Array, context: AttentionContext, source: AttentionContext | None
    ) -> jax.Array:
        model, config, D = self.model, self.config, self.model.width
        if not context.mask.causal:
            raise UserError("A recurrent block reads a row from left to right, so its tokens take no ranks.")
        gates = (None, GATES[config.block]), ("mlp", D)
        project = Dense(model, (("width", D),), gates, config.bias, fp8=self.execution.fp8, name="input")
        cell = Recurrence(model, config, name="recurrence")
        return self.residual("norm", x_BTD, lambda h_BTD: cell(project(h_BTD), context))
