"""A softmax cross-entropy that never holds all the logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from llm.distributed import sharding
from llm.model.embedding import gathered, scattered
from llm.model.matmul import summed_over_rows

_VOCAB_MULTIPLE = 128  # matrix units are much slower on an odd size such as 50,257
_ABSENT = -1e30  # the logit of that padding; finite, as two of them are subtracted


class Options(NamedTuple):
    chunk: int
    """Tokens on a device whose logits exist at once."""
    z_loss: float = 0.0
    smoothing: float = 0.0


class Scores(NamedTuple):
    total: jax.Array
    """The weighted sum of the loss, with z-loss and smoothing. The only part that has a gradient."""
    nll_BT: jax.Array
    """-log p(target)"""
    log_z_BT: jax.Array


Layer = tuple[jax.Array, jax.Array, jax.Array | None]  # as `Transformer.output_layer` returns it


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def cross_entropy(layer: Layer, targets_BT: jax.Array, weights_BT: jax.Array, options: Options) -> Scores:
    """Each device makes a chunk of logits at a time, and their gradients while it has them."""
    return _forward(layer, targets_BT, weights_BT, options)[0]  # XLA drops the rest


def _forward(
    layer: Layer, targets_BT: jax.Array, weights_BT: jax.Array, options: Options
) -> tuple[Scores, Layer]:
    hidden_BTD, table_VD, bias_V = layer
    vocab = table_VD.shape[0]
    padding = 0 if sharding.on_one_cpu() else -vocab % (_VOCAB_MULTIPLE * sharding.shard_count("vocab"))
    padded_VD = jnp.pad(gathered(table_VD, hidden_BTD.dtype), ((0, padding), (0, 0)))
    padded_VD = sharding.constrain(padded_VD, None, "lookup_width")
    padded_V = None if bias_V is None else jnp.pad(bias_V, (0, padding))
    T = targets_BT.shape[1]
    hidden_BTD, targets_BT, weights_BT = (
        sharding.padded(x, 1, sharding.shard_count("length")) for x in (hidden_BTD, targets_BT, weights_BT)
    )
    split = sharding.spec(("batch", "length", "vocab"), (*targets_BT.shape, len(padded_VD)))
    rows, columns = PartitionSpec(*split[:2]), PartitionSpec(split[2])
    sums = sharding.joined(*rows)
    both = PartitionSpec(sums, split[2])
    scores, (d_hidden_BTD, d_tables, d_biases) = sharding.per_device(
        functools.partial(
            _on_device, vocab=vocab, axis=both[1], one_pass=_reads_logits_once(), options=options
        ),
        ((rows, columns, columns), rows, rows),
        (Scores._make([PartitionSpec(sums), rows, rows]), (rows, both, both)),
    )((hidden_BTD, padded_VD, padded_V), targets_BT, weights_BT)
    # Devices' table gradients are summed here, once, and not for each chunk. The padding goes first:
    # slicing the sum crashes the TPU compiler (libtpu for jax 0.10.2).
    d_tables = sharding.constrain(d_tables, "tokens", None, "lookup_width")[:, :vocab]
    d_table_VD = scattered(d_tables, sums, hidden_BTD.dtype)
    d_bias_V = None if d_biases is None else sharding.constrain(d_biases, "tokens", None)[:, :vocab].sum(0)
    scores = Scores(scores.total.sum(), scores.nll_BT[:, :T], scores.log_z_BT[:, :T])
    return scores, (d_hidden_BTD[:, :T], d_table_VD, d_bias_V)


def _backward(options: Options, gradients: Layer, cotangents: Scores) -> tuple[Layer, None, None]:
    return jax.tree.map(lambda x: (x * cotangents.total).astype(x.dtype), gradients), None, None


cross_entropy.defvjp(_forward, _backward)


def _reads_logits_once() -> bool:
    """On a GPU, where the loss waits for memory. Elsewhere two plain reductions are kept."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.platform in ("gpu", "cuda")


def _largest_and_sum(logits_NV: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Online softmax (Milakov and Gimelshein 2018): the maximum, and the sum of exp(logit - maximum)."""

    def merge(a: tuple[jax.Array, jax.Array], b: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (largest_a, sum_a), (largest_b, sum_b) = a, b
        fading = jnp.exp(-abs(largest_a - largest_b))
        merged = jnp.where(largest_a > largest_b, sum_a + sum_b * fading, sum_a * fading + sum_b)
        return jnp.maximum(largest_a, largest_b), merged

    start = jnp.float32(_ABSENT), jnp.float32(0)
    return jax.lax.reduce((logits_NV, jnp.ones_like(logits_NV)), start, merge, (1,))


def _on_device(
    layer: Layer,
    targets_BT: jax.Array,
    weights_BT: jax.Array,
    *,
    vocab: int,
    axis: str | None,
    one_pass: bool,
    options: Options,
) -> tuple[Scores, Layer]:
    """One device's tokens against its part of the vocabulary, which is split over the mesh's `axis`."""
    (hidden_BTD, table_VD, bias_V), (chunk, z_loss, smoothing) = layer, options
    tokens = targets_BT.size
    chunks = -(-tokens // chunk)
    size = -(-tokens // chunks)
    first_id = jax.lax.axis_index(axis) * len(table_VD) if axis else 0
    ids_V = first_id + jnp.arange(len(table_VD))

    def split(x: jax.Array) -> jax.Array:
        flat = x.reshape(tokens, *x.shape[2:])
        flat = jnp.pad(flat, ((0, chunks * size - tokens), *[(0, 0)] * (flat.ndim - 1)))
        return flat.reshape(chunks, size, *x.shape[2:])

    def join(x: jax.Array) -> jax.Array:
        return x.reshape(chunks * size, *x.shape[2:])[:tokens].reshape(*targets_BT.shape, *x.shape[2:])

    def everywhere(x: jax.Array, reduce: Callable[..., jax.Array] = jax.lax.psum) -> jax.Array:
        return reduce(x, axis) if axis else x

    def one_chunk(sums: Any, inputs: Any) -> tuple[Any, Any]:
        (d_table_VD, d_bias_V), (hidden_ND, targets_N, weights_N) = sums, inputs

        def at_targets(x: jax.Array, *rows: jax.Array) -> jax.Array:
            found = x.at[*rows, targets_N - first_id].get(
                mode="fill", fill_value=0, wrap_negative_indices=False
            )
            return found.astype(jnp.float32)

        raw_NV = hidden_ND @ table_VD.T
        logits_NV, target_N = raw_NV.astype(jnp.float32), at_targets(raw_NV, jnp.arange(size))
        if bias_V is not None:
            logits_NV, target_N = logits_NV + bias_V, target_N + at_targets(bias_V)
        real_NV = jnp.where(ids_V < vocab, logits_NV, _ABSENT) if axis or len(ids_V) > vocab else logits_NV
        if one_pass:
            own_largest_N, own_sum_N = _largest_and_sum(real_NV)
            largest_N = everywhere(own_largest_N, jax.lax.pmax)
            sum_N = everywhere(own_sum_N * jnp.exp(own_largest_N - largest_N))
            exp_NV = jnp.exp(real_NV - largest_N[:, None])
        else:
            largest_N = everywhere(real_NV.max(-1), jax.lax.pmax)
            exp_NV = jnp.exp(real_NV - largest_N[:, None])
            sum_N = everywhere(exp_NV.sum(-1))
        log_z_N = largest_N + jnp.log(sum_N)
        surprise_N = log_z_N - everywhere(target_N)
        loss_N = (1 - smoothing) * surprise_N + z_loss * jnp.square(log_z_N)

        scale_N = weights_N * (1 + 2 * z_loss * log_z_N) / sum_N
        wanted_NV = jnp.where(ids_V == targets_N[:, None], (1 - smoothing) * weights_N[:, None], 0)
        if smoothing:
            loss_N += smoothing * (log_z_N - everywhere(logits_NV.sum(-1)) / vocab)  # padding's logits are 0
            wanted_NV += jnp.where(ids_V < vocab, smoothing / vocab * weights_N[:, None], 0)
        d_logits_NV = (exp_NV * scale_N[:, None] - wanted_NV).astype(hidden_ND.dtype)
        d_table_VD += summed_over_rows(d_logits_NV, hidden_ND, jnp.float32)
        if bias_V is not None:
            d_bias_V += d_logits_NV.sum(0, dtype=jnp.float32)
        scores = Scores(jnp.sum(weights_N * loss_N), surprise_N, log_z_N)
        return (d_table_VD, d_bias_V), (scores, d_logits_NV @ table_VD)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (table_VD, bias_V))
    sums, (scores, d_hidden) = jax.lax.scan(
        one_chunk, zeros, tuple(map(split, (hidden_BTD, targets_BT, weights_BT)))
    )
    scores = Scores(scores.total.sum()[None], join(scores.nll_BT), join(scores.log_z_BT))
    d_tables, d_biases = jax.tree.map(lambda x: x[None], sums)
    return scores, (join(everywhere(d_hidden)), d_tables, d_biases)
