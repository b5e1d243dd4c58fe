"""Transformer-XL's memory between the parts of a row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from llm.config.model import StackConfig
from llm.model.attention import AttentionContext
from llm.model.context import segments_or_ones, with_types
from llm.model.mask import Mask
from llm.model.positions import Distances
from llm.types import Tokens


class Memory(NamedTuple):
    """Each row of the input is one of `parts` consecutive parts of a text, and sees the end of those before.

    A layer remembers its input, which does not depend on the same layer's output in an earlier part. So all
    the parts run at once, as rows, and not one after another.
    """

    parts: int
    reused: int
    """Only this many tokens at the start of each part are remembered."""
    length: int

    def before(self, x: jax.Array) -> jax.Array:
        """Puts in front of each part what it remembers: zeros where the text had not begun."""
        texts = jax.lax.stop_gradient(x[:, : self.reused]).reshape(-1, self.parts * self.reused, *x.shape[2:])
        texts = jnp.pad(texts, ((0, 0), (self.length, 0), *[(0, 0)] * (x.ndim - 2)))
        starts = range(0, self.parts * self.reused, self.reused)
        remembered = jnp.stack([texts[:, start : start + self.length] for start in starts], axis=1)
        return jnp.concatenate([remembered.reshape(len(x), self.length, *x.shape[2:]), x], axis=1)


def two_stream_context(
    config: StackConfig, tokens: Tokens, queries_BP: jax.Array | None, memory: Memory | None
) -> AttentionContext:
    """Yang et al. 2019, §2.3. The query stream's rows follow the content's, and only those make keys.

    A query has the position, segment and type of the token at its place, and sees only lower ranks.
    """
    assert config.positions == "relative"
    T = tokens.ids.shape[1]
    segments = segments_or_ones(tokens.segments, tokens.ids)
    ranks = jnp.zeros_like(tokens.ids) if tokens.ranks is None else tokens.ranks

    def of_queries(x_BT: jax.Array, less: int = 0) -> jax.Array:
        if queries_BP is None:
            return x_BT
        return jnp.concatenate([x_BT, jnp.take_along_axis(x_BT, queries_BP, axis=1) - less], axis=1)

    def of_keys(x: jax.Array) -> jax.Array:
        return memory.before(x[:, :T]) if memory else x[:, :T]

    def after_zeros(x_BT: jax.Array, fill: int = 0) -> jax.Array:
        return jnp.pad(x_BT, ((0, 0), (memory.length if memory else 0, 0)), constant_values=fill)

    mask = Mask(
        of_queries(segments),
        of_keys(segments),
        of_queries(ranks, 1),
        after_zeros(ranks, -1),
        False,
        is_cross=True,
    )
    distances = Distances.between(of_queries(tokens.positions), of_keys(tokens.positions))
    context = AttentionContext(mask, of_keys, distances=distances)
    if tokens.types is None:
        return context
    return with_types(config, context, of_queries(tokens.types), after_zeros(tokens.types))
