"""The KV cache. Prefill creates it from a prompt, and each decoding step adds one token.

It is passed in and returned, never kept by a module. A block sees its own part as a collection of Flax
variables, in which recurrent and convolutional blocks keep their state too.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from llm.config.model import StackConfig
from llm.distributed.sharding import constrain, padded
from llm.model.context import AttentionContext, segments_or_ones, self_context, with_positions
from llm.model.mask import Mask
from llm.types import Tokens

COLLECTION = "cache"
_SOURCE = "source_"  # begins the names of cross-attention's keys and values


class KVCache(NamedTuple):
    layers: Any
    """For each group of layers, their collections: stacked, or a tuple if unrolled. None before prefill."""
    segments: jax.Array
    """(B, S): the segment id of each key, and 0 where there is none yet."""
    length: jax.Array
    """How many keys it holds."""

    @classmethod
    def empty(cls, batch_size: int, max_cache_len: int) -> "KVCache":
        """It takes a prompt, padded on the left, and then one token at a time."""
        return cls(None, jnp.zeros((batch_size, max_cache_len), jnp.int32), jnp.zeros((), jnp.int32))

    def take(self, indices_B: jax.Array, same_sources: bool = False) -> "KVCache":
        """Those sequences, as for beam search. `same_sources`: each has the source of the one it replaces."""

        def take_group(group: Any) -> Any:
            batch_axis = 0 if isinstance(group, tuple) else 1

            def take(path: Any, x: jax.Array) -> jax.Array:
                if same_sources and path[-1].key.startswith(_SOURCE):
                    return x
                return jnp.take(x, indices_B, axis=batch_axis, mode="clip")

            return jax.tree.map_with_path(take, group)

        return KVCache(tuple(map(take_group, self.layers)), self.segments[indices_B], self.length)


def cached_context(config: StackConfig, tokens: Tokens, cache: KVCache) -> tuple[AttentionContext, KVCache]:
    """The context for these tokens, and the cache with their segment ids added.

    In prefill the prompt attends as any sequence does. A token after it sees all that the cache holds.
    """
    max_cache_len = cache.segments.shape[1]
    segments_BT = segments_or_ones(tokens.segments, tokens.ids)
    segments_BS = jax.lax.dynamic_update_slice_in_dim(cache.segments, segments_BT, cache.length, axis=1)
    if cache.layers is None:
        context = self_context(config, tokens, causal=True)
    else:
        context = AttentionContext(Mask(segments_BT, segments_BS), cache_len=cache.length)
        context = with_positions(config, context, tokens, max_cache_len, cache.length)
    cache = KVCache(cache.layers, segments_BS, cache.length + tokens.ids.shape[1])
    return context.replace(max_cache_len=max_cache_len), cache


def update(attention: nn.Module, name: str, new_BTGK: jax.Array, context: AttentionContext) -> jax.Array:
    """Stores new keys or values, heads before positions. Returns all that the queries attend to.

    Cross-attention's are made once, in prefill. In decoding, the compiler drops their `new_BTGK`.
    """
    assert context.max_cache_len
    is_source = context.source_BSD is not None
    if is_source:
        name = _SOURCE + name
    new_BGTK = new_BTGK.swapaxes(1, 2)
    if context.cache_len is None:
        all_BGSK = padded(new_BGTK, 2, context.max_cache_len)
    else:
        all_BGSK = attention.get_variable(COLLECTION, name)
        if not is_source:
            all_BGSK = jax.lax.dynamic_update_slice_in_dim(all_BGSK, new_BGTK, context.cache_len, axis=2)
    attention.put_variable(COLLECTION, name, constrain(all_BGSK, "batch", "kv_heads", None, None))
    return new_BTGK if context.cache_len is None else all_BGSK.swapaxes(1, 2)
