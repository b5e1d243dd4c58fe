"""A stack of blocks, scanned or unrolled over one layout: each weight has the layers as its first axis."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import meta

from llm.config.model import GATES, Execution, ModelConfig, StackConfig
from llm.distributed.sharding import along_length, gather_residual, on_one_cpu, shard_residual
from llm.model.attention import AttentionContext
from llm.model.block import Block
from llm.model.context import EncoderOutput, cached_context, cross_context, plain_context
from llm.model.dropout import Dropout, Rate, drop
from llm.model.embedding import Embedding
from llm.model.kv_cache import KVCache
from llm.model.layers import Dense, Norm, kernel_init
from llm.model.matmul import saves_matmuls
from llm.model.params import param
from llm.model.positions import buckets, sinusoids, skew
from llm.model.remat import checkpointed
from llm.model.variants.evolved import Cell
from llm.model.variants.recurrent import Recurrent
from llm.model.variants.two_stream import Memory, two_stream_context
from llm.types import Params, Tokens

_BLOCKS = {"serial": Block, "parallel": Block, "evolved": Cell} | dict.fromkeys(GATES, Recurrent)


class Stack(nn.Module):
    model: ModelConfig
    config: StackConfig
    execution: Execution
    causal: bool

    @nn.compact
    def __call__(
        self,
        x_BTD: jax.Array,
        tokens: Tokens,
        dropout: Dropout,
        cache: KVCache | None = None,
        source: EncoderOutput | None = None,
        queries_BP: jax.Array | None = None,
        memory: Memory | None = None,
    ) -> tuple[jax.Array, KVCache | None]:
        model, config = self.model, self.config
        x_BTD = self._embed(x_BTD, tokens, dropout.residual)
        if config.query_stream:
            start = param(self, "query", ((None, model.width),), nn.initializers.normal(model.init_std))
        if queries_BP is not None:
            start_BPD = jnp.broadcast_to(start, (*queries_BP.shape, model.width)).astype(x_BTD.dtype)
            x_BTD = jnp.concatenate([x_BTD, drop(start_BPD, dropout.residual)], axis=1)
            x_BTD = along_length(x_BTD, "batch", "length", None)

        if cache is not None:
            context, cache = cached_context(config, tokens, cache)
        elif queries_BP is not None or memory is not None:
            context = two_stream_context(config, tokens, queries_BP, memory)
        else:
            context = plain_context(config, tokens, self.causal)
        if config.positions == "bucketed":
            context = context._replace(bias_BHTS=self._bucket_bias(context, x_BTD.shape[1]), distances=None)
        is_cross = source and cross_context(tokens, source, context)

        x_BTD, states = self._layers(x_BTD, context, is_cross, cache and cache.layers, dropout)
        if queries_BP is not None:
            x_BTD = x_BTD[:, tokens.ids.shape[1] :]
        if config.norm_placement == "pre":
            x_BTD = Norm(config, name="norm")(x_BTD)
        return gather_residual(x_BTD), cache and cache._replace(layers=states)

    @nn.nowrap
    def _embed(self, x_BTD: jax.Array, tokens: Tokens, dropout: Rate) -> jax.Array:
        model, config, width = self.model, self.config, self.model.table_width
        if model.scale_embeddings:
            x_BTD *= width**0.5
        if config.positions == "learned":
            assert model.max_positions
            table = Embedding(
                model.max_positions + config.position_offset, width, model.init_std, name="positions"
            )
            x_BTD += table(tokens.positions + config.position_offset)
        if config.positions == "sinusoidal":
            x_BTD += sinusoids(tokens.positions, width)
        if config.token_types:
            types_BT = jnp.zeros_like(tokens.ids) if tokens.types is None else tokens.types
            x_BTD += Embedding(config.token_types, width, model.init_std, name="types")(types_BT)
        if config.embedding_norm:
            x_BTD = Norm(config, name="embedding_norm")(x_BTD)
        x_BTD = drop(shard_residual(x_BTD.astype(self.execution.dtype)), dropout)
        if not model.projects_embeddings:
            return x_BTD
        project = Dense(model, ((None, width),), (("width", model.width),), config.bias, name="projection")
        return shard_residual(project(x_BTD))

    @nn.nowrap
    def _bucket_bias(self, context: AttentionContext, queries: int) -> jax.Array:
        model, config, distances = self.model, self.config, context.distances
        assert distances is not None
        init = kernel_init(model, model.width)
        table = param(self, "bucket_bias", ((None, config.buckets), ("heads", config.heads)), init)
        bucket_R = buckets(distances.values_R, config.buckets, config.bucket_distance, not self.causal)
        bias_HR = jnp.take(table, bucket_R, axis=0).T
        bias_BHTR = jnp.broadcast_to(bias_HR[None, :, None], (1, config.heads, queries, len(bucket_R)))
        bias_BHTS = skew(bias_BHTR, distances.keys)
        return along_length(bias_BHTS, None, "attending_heads", None, None)

    @nn.nowrap
    def _layers(
        self,
        x_BTD: jax.Array,
        context: AttentionContext,
        source: AttentionContext | None,
        states: Any,
        dropout: Dropout,
    ) -> tuple[jax.Array, Any]:
        config = self.config
        block = _BLOCKS[config.block](self.model, config, self.execution, dropout, parent=None)

        def init_layers() -> Params:
            keys = jax.random.split(self.make_rng("params"), 1 if config.shared_layers else config.layers)
            layers = jax.vmap(lambda key: block.init(key, x_BTD, context, source)["params"])(keys)
            return meta.add_axis(layers, 0, {})

        params = meta.unbox(self.variable("params", "layers", init_layers).value)
        if self.is_initializing():
            return x_BTD, states
        shared = jax.tree.map(lambda leaf: leaf[0], params) if config.shared_layers else {}
        key = self.make_rng("dropout") if any(dropout) else None

        def layer(window: int | None, x_BTD: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
            number, own, state = inputs
            windowed = context._replace(mask=context.mask.replace(window=window))
            rngs = {} if key is None else {"dropout": jax.random.fold_in(key, number)}
            variables = {"params": own | shared, "cache": state or {}}
            y_BTD, changed = block.apply(variables, x_BTD, windowed, source, rngs=rngs, mutable="cache")
            return y_BTD, changed["cache"] if context.room else None

        # Under `jit` a layer is traced once, however often it is unrolled.
        scanned = self.execution.layers == "scan" and config.layers > 1 and len(config.windows) == 1
        layers = (functools.partial(layer, window) for window in config.windows)
        pattern: list[Callable[..., Any]] = [
            jax.jit(checkpointed(f, self.execution, scanned)) for f in layers
        ]
        inputs = jnp.arange(config.layers), {} if shared else params, states
        if self.execution.layers == "scan":
            return _scan(pattern, x_BTD, inputs)

        def unrolled(x_BTD: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
            return _unroll(pattern, x_BTD, [unstack_layers(each, config.layers) for each in inputs])

        # A CPU's time goes to the products. It makes the rest again, even each layer's slice of a weight.
        if on_one_cpu() and self.execution.remat == "none" and not context.room:
            return jax.checkpoint(unrolled, policy=saves_matmuls)(x_BTD, inputs)
        return unrolled(x_BTD, inputs)


def unstack_layers(stacked: Any, layers: int) -> tuple[Any, ...]:
    """A tree for each layer. Unrolled layers take weights in this form too, and then copy none."""
    if isinstance(stacked, tuple):
        return stacked
    leaves, tree = jax.tree.flatten(stacked)
    # The gradient of `unstack` is one concatenation; that of indexing is a padded sum for each layer.
    parts = [jnp.unstack(leaf) for leaf in leaves]
    return tuple(jax.tree.unflatten(tree, [each[n] for each in parts]) for n in range(layers))


def _unroll(pattern: list[Callable[..., Any]], x: jax.Array, inputs: list[Any]) -> tuple[jax.Array, Any]:
    outputs = []
    for n, own in enumerate(zip(*inputs, strict=True)):
        x, output = pattern[n % len(pattern)](x, own)
        outputs.append(output)
    return x, tuple(outputs)


def _scan(pattern: list[Callable[..., Any]], x: jax.Array, stacked: Any) -> tuple[jax.Array, Any]:
    """Scans over repeats of the pattern, so that each layer's window is static."""

    def repeat(x: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        x, outputs = _unroll(pattern, x, [unstack_layers(each, len(pattern)) for each in inputs])
        return x, jax.tree.map(lambda *parts: jnp.stack(parts), *outputs)

    repeats = jax.tree.map(lambda leaf: leaf.reshape(-1, len(pattern), *leaf.shape[1:]), stacked)
    x, outputs = jax.lax.scan(repeat, x, repeats)
    return x, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), outputs)
