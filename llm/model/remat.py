"""Activation checkpointing: what a layer keeps for the backward pass."""

from collections.abc import Callable
from typing import Any

import jax

from llm.config.model import Execution
from llm.distributed.sharding import on_one_cpu, shard_count

ATTENDED = "attended"  # names a fused attention kernel's output and its softmax statistics
_CUDNN_FORWARD = "dot_product_attention_fwd_wrapper"  # JAX gives the results of this primitive no name


def keeps_attention(primitive: Any, *_: Any, **settings: Any) -> bool:
    """A policy under which no fused attention kernel runs its forward pass twice."""
    return primitive.name == _CUDNN_FORWARD or (primitive.name == "name" and settings["name"] == ATTENDED)


_POLICIES = {
    "dots": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable, keeps_attention
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def checkpointed(layer: Callable[..., Any], execution: Execution, scanned: bool) -> Callable[..., Any]:
    """`scanned`: each call is a turn of a loop, which keeps XLA from merging the two forward passes."""
    if execution.remat == "none":
        return layer
    # Without the barrier, XLA gathers a norm's output a turn early, and recomputes what leads to it twice.
    barrier = not scanned or shard_count("stream_length") > shard_count("length")
    return jax.checkpoint(layer, policy=_POLICIES[execution.remat], prevent_cse=barrier)


def as_stored(x: jax.Array) -> jax.Array:
    """For a backward pass. XLA then cannot swap what is made from `x` for arrays of the forward pass."""
    return jax.lax.optimization_barrier(x)


def recomputed(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """`jax.checkpoint`, without its barrier on the cotangent, which keeps XLA from fusing across it."""
    if on_one_cpu():
        return jax.checkpoint(function)
    wrapped = jax.custom_vjp(lambda x: function(x))
    wrapped.defvjp(lambda x: (function(x), x), lambda x, d_y: jax.vjp(function, as_stored(x))[1](d_y))
    return wrapped
