"""Which keys a query sees: one rule for causal, bidirectional, prefix, permuted and cross-attention."""

import functools

import jax
import jax.numpy as jnp
from flax import struct


class Mask(struct.PyTreeNode):
    """A query sees the keys of its own segment whose rank is not above its own.

    If `causal`, only those that are not after it, and within the window. These two are static, so that a
    kernel can skip whole tiles. A query that sees nothing gives zeros.
    """

    query_segments: jax.Array | None = None
    key_segments: jax.Array | None = None
    query_ranks: jax.Array | None = None
    key_ranks: jax.Array | None = None
    causal: bool = struct.field(pytree_node=False, default=True)
    window: int | None = struct.field(pytree_node=False, default=None)
    is_cross: bool = struct.field(pytree_node=False, default=False)
    """The queries are not among the keys, so one may see nothing."""

    def visible(self, queries_T: jax.Array, keys_S: jax.Array) -> jax.Array | None:
        """(B or 1, T, S), given each query's and key's place in the row. None: everything."""
        distance_TS = (queries_T[:, None] - keys_S)[None]
        return _all(
            distance_TS >= 0 if self.causal else None,
            None if self.window is None else distance_TS < self.window,
            self.dense(),
        )

    def dense(self) -> jax.Array | None:
        """(B, T, S): the part that depends on the data."""
        same = in_order = None
        if self.query_segments is not None and self.key_segments is not None:
            same = self.query_segments[:, :, None] == self.key_segments[:, None, :]
        if self.query_ranks is not None and self.key_ranks is not None:
            in_order = self.query_ranks[:, :, None] >= self.key_ranks[:, None, :]
        return _all(same, in_order)

    def blind(self) -> jax.Array | None:
        """(B, T): the queries that see nothing. None where there can be no such query."""
        dense_BTS = self.dense() if self.is_cross else None
        return None if dense_BTS is None else ~dense_BTS.any(-1)

    def part(self, queries: slice, keys: slice) -> "Mask":
        cuts = {"query_segments": queries, "query_ranks": queries, "key_segments": keys, "key_ranks": keys}
        return self.replace(
            **{n: x[:, cut] for n, cut in cuts.items() if (x := getattr(self, n)) is not None}
        )


def _all(*conditions: jax.Array | None) -> jax.Array | None:
    given = [condition for condition in conditions if condition is not None]
    return functools.reduce(jnp.logical_and, given) if given else None
