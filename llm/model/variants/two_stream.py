"""XLNet's two-stream attention (Yang et al. 2019, §2.3), with Transformer-XL's memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from llm.config.model import StackConfig
from llm.model.context import AttentionContext, segments_or_ones, with_types
from llm.model.mask import Mask
from llm.model.positions import Distances
from llm.types import Tokens


class Memory(NamedTuple):
    """Each input sequence is one of `parts` consecutive parts of a text, and sees the end of those before.

    A layer remembers its input, which does not depend on the same layer's output in an earlier part. So all
    the parts run at once, as a batch, and not one after another.
    """

    parts: int
    reused: int
    """Only this many tokens at the start of each part are remembered."""
    length: int

    def prepend(self, x: jax.Array) -> jax.Array:
        """Puts in front of each part what it remembers: zeros where the text had not begun."""
        texts = jax.lax.stop_gradient(x[:, : self.reused]).reshape(-1, self.parts * self.reused, *x.shape[2:])
        texts = jnp.pad(texts, ((0, 0), (self.length, 0), *[(0, 0)] * (x.ndim - 2)))
        starts = range(0, self.parts * self.reused, self.reused)
        remembered = jnp.stack([texts[:, start : start + self.length] for start in starts], axis=1)
        return jnp.concatenate([remembered.reshape(len(x), self.length, *x.shape[2:]), x], axis=1)


class TwoStreamContext(AttentionContext):
    """The query stream follows the content stream along the length. Only the content and memory make keys."""

    content_len: int = struct.field(pytree_node=False, default=0)
    memory: Memory | None = struct.field(pytree_node=False, default=None)

    def key_inputs(self, x_BTD: jax.Array) -> jax.Array:
        return _of_keys(x_BTD, self.content_len, self.memory)


def two_stream_context(
    config: StackConfig, tokens: Tokens, queries_BP: jax.Array | None, memory: Memory | None
) -> AttentionContext:
    """A query has the position, segment and type of the token at its index, and sees only lower ranks."""
    assert config.positions == "relative"
    assert queries_BP is None or config.query_stream
    T = tokens.ids.shape[1]
    segments = segments_or_ones(tokens.segments, tokens.ids)
    ranks = jnp.zeros_like(tokens.ids) if tokens.ranks is None else tokens.ranks

    def both_streams(x_BT: jax.Array, less: int = 0) -> jax.Array:
        if queries_BP is None:
            return x_BT
        return jnp.concatenate([x_BT, jnp.take_along_axis(x_BT, queries_BP, axis=1) - less], axis=1)

    def after_memory(x_BT: jax.Array, fill: int) -> jax.Array:
        return jnp.pad(x_BT, ((0, 0), (memory.length if memory else 0, 0)), constant_values=fill)

    mask = Mask(
        query_segments=both_streams(segments),
        key_segments=_of_keys(segments, T, memory),
        query_ranks=both_streams(ranks, less=1),
        key_ranks=after_memory(ranks, fill=-1),
        causal=False,
        is_cross=True,
    )
    distances = Distances.between(both_streams(tokens.positions), _of_keys(tokens.positions, T, memory))
    context = TwoStreamContext(mask, distances=distances, content_len=T, memory=memory)
    if tokens.types is None:
        return context
    return with_types(config, context, both_streams(tokens.types), after_memory(tokens.types, fill=0))


def _of_keys(x: jax.Array, content_len: int, memory: Memory | None) -> jax.Array:
    content = x[:, :content_len]
    return memory.prepend(content) if memory else content
