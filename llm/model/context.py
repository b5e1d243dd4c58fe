"""From a stack's tokens to what its attention needs: over a row, a source, a cache, or two streams."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from llm.config.model import StackConfig
from llm.model.attention import AttentionContext
from llm.model.kv_cache import KVCache
from llm.model.mask import Mask
from llm.model.positions import Distances
from llm.types import Tokens


class EncoderOutput(NamedTuple):
    """What a decoder attends to."""

    hidden_BSD: jax.Array
    segments: jax.Array | None


def segments_or_ones(segments: jax.Array | None, like: jax.Array) -> jax.Array:
    return jnp.ones(like.shape[:2], jnp.int32) if segments is None else segments


def cross_context(tokens: Tokens, source: EncoderOutput, own: AttentionContext) -> AttentionContext:
    """A target sees the source that has its segment's number."""
    mask = Mask(causal=False, is_cross=True)
    if tokens.segments is not None or source.segments is not None:
        ours, theirs = (
            segments_or_ones(tokens.segments, tokens.ids),
            segments_or_ones(source.segments, source.hidden_BSD),
        )
        mask = mask.replace(query_segments=ours, key_segments=theirs)
    return AttentionContext(
        mask, lambda _: source.hidden_BSD, room=own.room and source.hidden_BSD.shape[1], cached=own.cached
    )


def plain_context(config: StackConfig, tokens: Tokens, causal: bool) -> AttentionContext:
    causal &= tokens.ranks is None
    mask = Mask(tokens.segments, tokens.segments, tokens.ranks, tokens.ranks, causal)
    context = _with_positions(config, tokens, AttentionContext(mask), tokens.ids.shape[1], 0)
    return with_types(config, context, tokens.types, tokens.types)


def cached_context(config: StackConfig, tokens: Tokens, cache: KVCache) -> tuple[AttentionContext, KVCache]:
    """A prompt attends as any row does. A token after it sees all that the cache holds."""
    own_BT, room = segments_or_ones(tokens.segments, tokens.ids), cache.segments.shape[1]
    segments_BS = jax.lax.dynamic_update_slice_in_dim(cache.segments, own_BT, cache.length, axis=1)
    if cache.layers is None:
        context = plain_context(config, tokens, causal=True)
    else:
        context = AttentionContext(Mask(own_BT, segments_BS), cached=cache.length)
        context = _with_positions(config, tokens, context, room, cache.length)
    return context._replace(room=room), KVCache(cache.layers, segments_BS, cache.length + tokens.ids.shape[1])


def _with_positions(
    config: StackConfig, tokens: Tokens, context: AttentionContext, keys: int, offset: int | jax.Array
) -> AttentionContext:
    if config.positions == "rotary":
        return context._replace(rotary_BT=tokens.positions)
    if config.positions in ("bucketed", "relative"):
        # Within a segment, places are as far apart as positions, so all rows share their distances.
        distances = Distances.consecutive(tokens.ids.shape[1], keys, offset, context.mask.causal)
        return context._replace(distances=distances)
    return context


def with_types(
    config: StackConfig, context: AttentionContext, queries_BT: jax.Array | None, keys_BS: jax.Array | None
) -> AttentionContext:
    if not config.relative_types or queries_BT is None or keys_BS is None:
        return context
    return context._replace(types=(queries_BT, keys_BS))
