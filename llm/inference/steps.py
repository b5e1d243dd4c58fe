"""What inference runs on the devices. Inputs are whole on every host, and so are the small results."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from llm.distributed.sharding import constrain
from llm.model.context import EncoderOutput
from llm.model.kv_cache import KVCache
from llm.model.transformer import Transformer
from llm.types import Array, Params, Tokens

_WHOLE = PartitionSpec()


class DecodeState(NamedTuple):
    """Rows in the middle of decoding."""

    logits_BV: jax.Array
    cache: KVCache
    source: EncoderOutput | None
    last: Tokens
    """The latest token of each row."""


class Choice(NamedTuple):
    """For each row: a token, and the likeliest ones. Log-probabilities are the model's own."""

    ids: Array
    logs: Array
    top_ids: Array
    top_logs: Array


class SamplingParams(NamedTuple):
    """None leaves a step out of the compiled program."""

    temperature: float | None
    top_p: float | None
    penalties: tuple[float, float] | None


@functools.partial(jax.jit, static_argnames=("model", "count"))
def prefill(
    model: Transformer, params: Params, prompt: Tokens, source: Tokens | None, count: int
) -> DecodeState:
    """Reads prompts that are padded on the left, and leaves room for `count` more tokens."""
    bound, (rows, length) = model.bind({"params": params}), prompt.ids.shape
    encoded = source and EncoderOutput(bound.encode(source), source.segments)
    hidden_BTD, cache = bound.decode(prompt, KVCache.empty(rows, length + count), encoded)
    assert cache
    last = jax.tree.map(lambda x_BT: x_BT[:, -1:], prompt._replace(ranks=None))
    return DecodeState(bound.unembed(hidden_BTD[:, -1:])[:, 0], cache, encoded, last)


@functools.partial(jax.jit, static_argnames="model", donate_argnames="state")
def decode_step(model: Transformer, params: Params, state: DecodeState, ids_B: Array) -> DecodeState:
    bound = model.bind({"params": params})
    last = state.last._replace(ids=ids_B[:, None], positions=state.last.positions + 1)
    hidden_BTD, cache = bound.decode(last, state.cache, state.source)
    assert cache
    return DecodeState(bound.unembed(hidden_BTD)[:, 0], cache, state.source, last)


@functools.partial(jax.jit, static_argnames="same_sources")
def take(state: DecodeState, rows_B: Array, same_sources: bool = False) -> DecodeState:
    taken = jax.tree.map(lambda x: x[rows_B], state._replace(cache=None))  # type: ignore[arg-type]
    return taken._replace(cache=state.cache.take(rows_B, same_sources))


@functools.partial(jax.jit, static_argnames=("top_k", "top"), out_shardings=_WHOLE)
def choose(
    logits_BV: jax.Array,
    drawn_BT: Array,
    step: Array,
    keys_B: Array,
    knobs: SamplingParams,
    top_k: int | None,
    top: int,
) -> Choice:
    """Penalties, the temperature, top-k and top-p, in that order. `drawn_BT` is filled up to `step`."""
    scores_BV = logits_BV = constrain(logits_BV, "batch", None)
    if knobs.penalties is not None:
        rows_B1, so_far_T = jnp.arange(len(drawn_BT))[:, None], jnp.arange(drawn_BT.shape[1]) < step
        counts_BV = jnp.zeros_like(logits_BV).at[rows_B1, drawn_BT].add(so_far_T.astype(jnp.float32))
        scores_BV -= knobs.penalties[0] * counts_BV + knobs.penalties[1] * (counts_BV > 0)
    if knobs.temperature is not None:
        # Shifted first, so that no temperature is too small.
        scores_BV = (scores_BV - scores_BV.max(-1, keepdims=True)) / jnp.maximum(knobs.temperature, 1e-30)
        if top_k and top_k < scores_BV.shape[1]:
            # XLA may compute the scores twice, and round them differently. So the best are set by their ids.
            best_BK, ids_BK = jax.lax.top_k(scores_BV, top_k)
            scores_BV = jnp.where(scores_BV >= best_BK.min(-1, keepdims=True), scores_BV, -jnp.inf)
            scores_BV = jnp.put_along_axis(scores_BV, ids_BK, best_BK, 1, inplace=False)
        if knobs.top_p is not None:
            scores_BV = jnp.where(nucleus(jax.nn.softmax(scores_BV), knobs.top_p), scores_BV, -jnp.inf)
        shape = scores_BV.shape[1:]
        scores_BV += jax.vmap(lambda key: jax.random.gumbel(jax.random.fold_in(key, step), shape))(keys_B)
    return _choice(logits_BV, _argmax(scores_BV), top)


def _argmax(x_BV: jax.Array) -> jax.Array:
    """First the block, as XLA's own is not vectorised on a CPU, where it takes as long as a layer."""
    size = 256
    blocks = jnp.pad(x_BV, ((0, 0), (0, -x_BV.shape[1] % size)), constant_values=-jnp.inf)
    blocks = blocks.reshape(len(x_BV), -1, size)
    block_B = blocks.max(-1).argmax(-1)
    return size * block_B + jnp.take_along_axis(blocks, block_B[:, None, None], axis=1)[:, 0].argmax(-1)


def nucleus(probabilities_BV: jax.Array, mass: float) -> jax.Array:
    """The fewest likeliest tokens that hold `mass`. It finds the least one's bits, where a sort is slow."""
    bits_BV = probabilities_BV.view(jnp.int32)

    def refine(bit: Array, least_B1: jax.Array) -> jax.Array:
        tried_B1 = least_B1 | (1 << (29 - bit))
        held_B1 = jnp.where(bits_BV >= tried_B1, probabilities_BV, 0).sum(-1, keepdims=True)
        return jnp.where((held_B1 >= mass) & (held_B1 > 0), tried_B1, least_B1)

    return bits_BV >= jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits_BV[:, :1]))


@functools.partial(jax.jit, static_argnames="top", out_shardings=_WHOLE)
def likeliest(logits_BV: jax.Array, top: int) -> Choice:
    return _choice(constrain(logits_BV, "batch", None), jnp.zeros(len(logits_BV), jnp.int32), top)


def _choice(logits_BV: jax.Array, ids_B: jax.Array, top: int) -> Choice:
    log_z_B1 = jax.nn.logsumexp(logits_BV, -1, keepdims=True)
    logs_B1 = jnp.take_along_axis(logits_BV, ids_B[:, None], axis=1) - log_z_B1
    if top == 1:
        top_logits, top_ids = logits_BV.max(-1, keepdims=True), _argmax(logits_BV)[:, None]
    else:
        top_logits, top_ids = jax.lax.top_k(logits_BV, min(top, logits_BV.shape[1]))
    return Choice(ids_B, logs_B1[:, 0], top_ids, top_logits - log_z_B1)


def hidden_states(model: Transformer, params: Params, tokens: Tokens, source: Tokens | None) -> jax.Array:
    """Of an encoder with a query stream: that stream's, at every place."""
    bound = model.bind({"params": params})
    if model.config.last.query_stream and tokens.ranks is not None:
        return bound.encode(tokens, jnp.broadcast_to(jnp.arange(tokens.ids.shape[1]), tokens.ids.shape))
    return bound.hidden(tokens, source)


hidden = jax.jit(hidden_states, static_argnames="model")


@functools.partial(jax.jit, out_shardings=_WHOLE)
def gather(hidden_BTD: jax.Array, rows_N: Array, places_N: Array) -> jax.Array:
    return hidden_BTD[rows_N, places_N]


@functools.partial(jax.jit, static_argnames=("model", "top"), out_shardings=_WHOLE)
def read(model: Transformer, params: Params, hidden_ND: jax.Array, targets_N: Array, top: int) -> Choice:
    """The log-probabilities of the targets. Logits are made only for the places that are asked about."""
    logits_NV = model.bind({"params": params}).unembed(constrain(hidden_ND, "batch", None)[:, None])[:, 0]
    return _choice(constrain(logits_NV, "batch", None), targets_N, top)
