"""Attention: projections, positions and the key/value cache around a kernel."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from llm.config.model import Execution, Heads, ModelConfig, StackConfig
from llm.distributed.sharding import along_length, constrain, padded, shard_count
from llm.model import kernels
from llm.model.dropout import Rate, seeds
from llm.model.kernels.params import AttentionParams
from llm.model.kernels.reference import reference_attention
from llm.model.layers import Dense, add_bias, kernel_init
from llm.model.mask import Mask
from llm.model.params import param
from llm.model.positions import Distances, rotate, sinusoids

SOURCE = "source_"  # begins the names of what a cache holds of the encoder's output


class AttentionContext(NamedTuple):
    """What one attention shares with its like in the stack's other layers. Each None leaves a step out."""

    mask: Mask
    keys: Callable[[jax.Array], jax.Array] | None = None
    """From the input to the states that make the keys and values, where those differ."""
    rotary_BT: jax.Array | None = None
    """The positions by which to rotate."""
    bias_BHTS: jax.Array | None = None
    distances: Distances | None = None
    types: tuple[jax.Array, jax.Array] | None = None
    """Of the queries and of the keys, if the scores depend on whether they are the same."""
    room: int | None = None
    """While decoding: how many keys the cache has room for."""
    cached: jax.Array | None = None
    """After the prompt: how many it already holds."""


class Attention(nn.Module):
    """While decoding, its keys and values are in the block's "cache" collection, heads before places."""

    model: ModelConfig
    config: StackConfig
    heads: Heads
    execution: Execution
    dropout: Rate

    @nn.compact
    def __call__(self, x_BTD: jax.Array, context: AttentionContext) -> jax.Array:
        model, config, (H, G, K) = self.model, self.config, self.heads
        width = (("width", model.width),)
        biased, out_biased = config.attention_biases
        scale = K**-0.5 if config.scale_scores else 1.0
        dense = functools.partial(Dense, model, fp8=self.execution.fp8)

        def project(name: str, x: jax.Array, axis: str, count: int, gain: float = 1.0) -> jax.Array:
            y = dense(width, ((axis, count), (None, K)), biased, gain=gain, name=name)(x)
            return constrain(y, "batch", "length", axis, None)

        x_BSD = context.keys(x_BTD) if context.keys else x_BTD
        q = project("query", x_BTD, "heads", H, K**-0.5 / scale)  # fresh scores are scaled either way
        k, v = project("key", x_BSD, "kv_heads", G), project("value", x_BSD, "kv_heads", G)
        if context.rotary_BT is not None:
            q, k = (rotate(x, context.rotary_BT, config) for x in (q, k))
        if config.adds_to_scores and H % shard_count("attending_heads") == 0:
            q = along_length(q, "batch", None, "attending_heads", None)  # so that its (T, S) terms are too

        scoring = AttentionParams(scale, context.bias_BHTS)
        if context.types is not None:
            scoring = self._with_types(scoring, q, *context.types)
        if context.distances is not None:
            scoring = self._with_distances(scoring, q, context.distances)
            q = self._shifted(q, "content_bias")
        if self.dropout:
            scoring = self._with_dropout(scoring, (len(q), H, q.shape[1], k.shape[1]))

        if context.room:
            k, v = self._remembered("keys", k, context), self._remembered("values", v, context)
        if context.cached is None:
            y_BTHK = kernels.attend(self.execution.attention, q, k, v, context.mask, scoring)
        else:
            y_BTHK = reference_attention(q, k, v, context.mask, scoring, context.cached)
        out = dense((("heads", H), (None, K)), width, out_biased, 2 * config.layers, name="out")
        return out(y_BTHK)

    @nn.nowrap
    def _remembered(self, name: str, new_BTGK: jax.Array, context: AttentionContext) -> jax.Array:
        """All that the queries attend to. A source's are made once: later, the compiler drops `new_BTGK`."""
        name, all_BGSK = SOURCE * context.mask.is_cross + name, new_BTGK.swapaxes(1, 2)
        if context.cached is None:
            all_BGSK = padded(all_BGSK, 2, context.room or 1)
        elif context.mask.is_cross:
            all_BGSK = self.get_variable("cache", name)
        else:
            old_BGSK: jax.Array = self.get_variable("cache", name)
            all_BGSK = jax.lax.dynamic_update_slice_in_dim(old_BGSK, all_BGSK, context.cached, axis=2)
        self.put_variable("cache", name, constrain(all_BGSK, "batch", "kv_heads", None, None))
        return new_BTGK if context.cached is None else all_BGSK.swapaxes(1, 2)

    @nn.nowrap
    def _shifted(self, q_BTHK: jax.Array, name: str) -> jax.Array:
        H, _, K = self.heads
        return add_bias(q_BTHK, param(self, name, (("heads", H), (None, K)), nn.initializers.zeros))

    @nn.nowrap
    def _with_dropout(self, scoring: AttentionParams, shape: tuple[int, ...]) -> AttentionParams:
        key, probability = self.make_rng("dropout"), self.dropout.probability
        if self.dropout.generator == "threefry":
            return scoring.replace(
                dropout=probability, kept_BHTS=jax.random.bernoulli(key, 1 - probability, shape)
            )
        query_seeds_BHT, key_seeds_S = seeds(key, shape)
        return scoring.replace(dropout=probability, query_seeds_BHT=query_seeds_BHT, key_seeds_S=key_seeds_S)

    @nn.nowrap
    def _with_distances(
        self, scoring: AttentionParams, q_BTHK: jax.Array, distances: Distances
    ) -> AttentionParams:
        """Terms (b) and (d) of Dai et al. 2019, §3.3."""
        (H, _, K), D = self.heads, self.model.width
        project = Dense(self.model, (("width", D),), (("heads", H), (None, K)), False, name="distance")
        return scoring.replace(
            distance_keys_RHK=project(sinusoids(distances.values_R, D).astype(q_BTHK.dtype)),
            distance_queries_BTHK=self._shifted(q_BTHK, "distance_bias"),
            farthest_=distances.values_R[0],
            query_positions_BT=distances.positions[0],
            key_positions_BS=distances.positions[1],
        )

    @nn.nowrap
    def _with_types(
        self, scoring: AttentionParams, q_BTHK: jax.Array, queries_BT: jax.Array, keys_BS: jax.Array
    ) -> AttentionParams:
        """Yang et al. 2019, §2.5."""
        H, _, K = self.heads
        init = kernel_init(self.model, K)
        keys = param(self, "types", ((None, 2), ("heads", H), (None, K)), init, inputs=1)
        q_BTHK = self._shifted(q_BTHK, "type_bias").astype(jnp.float32)
        same_BHT, other_BHT = jnp.einsum("bthk,nhk->nbht", q_BTHK, keys)
        return scoring.replace(
            same_type_BHT=same_BHT, other_type_BHT=other_BHT, query_types_BT=queries_BT, key_types_BS=keys_BS
        )
