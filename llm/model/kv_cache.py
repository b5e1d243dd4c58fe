"""The KV cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from llm.model.attention import SOURCE


class KVCache(NamedTuple):
    """What decoding remembers. Passed in and returned, never kept by a module."""

    layers: Any
    """Each block's "cache" collection: stacked, or a tuple if they are unrolled. The prompt makes it."""
    segments: jax.Array
    length: jax.Array

    @classmethod
    def empty(cls, rows: int, length: int) -> "KVCache":
        """It takes a prompt, padded on the left, and then one token at a time."""
        return cls(None, jnp.zeros((rows, length), jnp.int32), jnp.zeros((), jnp.int32))

    def take(self, rows_B: jax.Array, same_sources: bool = False) -> "KVCache":
        """Those rows. With `same_sources`, each has the source of the row that it replaces."""

        def take(path: Any, x: jax.Array) -> jax.Array:
            if same_sources and path[-1].key.startswith(SOURCE):
                return x
            return jnp.take(x, rows_B, axis=0 if isinstance(self.layers, tuple) else 1, mode="clip")

        return KVCache(jax.tree.map_with_path(take, self.layers), self.segments[rows_B], self.length)
