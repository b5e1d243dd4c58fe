"""Attention kernels. All compute what `reference` does; `execution.py` knows what each cannot take."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from llm.distributed import sharding
from llm.model.kernels.cudnn import cudnn_attention, cudnn_packed_attention
from llm.model.kernels.flash import triton_attention
from llm.model.kernels.params import AttentionParams
from llm.model.kernels.reference import blocked_attention, reference_attention
from llm.model.kernels.splash import splash_attention
from llm.model.mask import Mask

KERNELS: dict[str, Callable[[jax.Array, jax.Array, jax.Array, Mask, AttentionParams], jax.Array]] = {
    "reference": reference_attention,
    "blocked": blocked_attention,
    "cudnn": cudnn_attention,
    "cudnn_packed": cudnn_packed_attention,
    "triton": triton_attention,
    "splash": splash_attention,
}
_SPLIT = {"B": "batch", "H": "attending_heads"}  # of a `AttentionParams`'s axes, inside a kernel
_SPLIT_OUTSIDE = {"B": "batch", "H": "heads", "T": "length"}
_calls: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("calls", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Any]]:
    """Gathers, from each call of `attend`, the shapes of the queries and keys, the mask and the scoring."""
    calls: list[Any] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def attend(
    kernel: str,
    q_BTHK: jax.Array,
    k_BSGK: jax.Array,
    v_BSGK: jax.Array,
    mask: Mask,
    scoring: AttentionParams | None = None,
) -> jax.Array:
    """Runs a kernel on each device's rows and heads.

    Devices that share a row trade their parts of its length for parts of its heads (Jacobs et al. 2023).
    So a kernel sees whole rows: its causal order and window stay static, and all devices have equal work.
    """
    scoring = scoring or AttentionParams(q_BTHK.shape[-1] ** -0.5)
    if mask.window is not None and mask.window >= k_BSGK.shape[1]:
        mask = mask.replace(window=None)
    if (calls := _calls.get()) is not None:
        calls.append((q_BTHK.shape, k_BSGK.shape, mask, scoring))
    H, parts = q_BTHK.shape[2], sharding.shard_count("attending_heads")
    if sharding.shard_count("length") > 1 and H % parts:
        k_BSGK, v_BSGK = (jnp.repeat(x, H // x.shape[2], axis=2) for x in (k_BSGK, v_BSGK))
        q_BTHK, k_BSGK, v_BSGK = (sharding.padded(x, 2, parts) for x in (q_BTHK, k_BSGK, v_BSGK))
        q_BTHK = sharding.constrain(q_BTHK, "batch", "length", "heads", None)
        scoring = scoring.map(lambda x, axes: _with_empty_heads(x, axes, parts))
    heads = sharding.spec(("batch", None, "attending_heads", None), q_BTHK.shape)
    # With fewer key/value heads than devices, each device gets a copy of the ones that its queries use.
    groups = k_BSGK.shape[2]
    if heads[2] and (copies := math.lcm(groups, parts) // groups) > 1:
        k_BSGK, v_BSGK = (jnp.repeat(x, copies, axis=2) for x in (k_BSGK, v_BSGK))
    k_BSGK, v_BSGK = (sharding.along_length(x, "batch", "length", "heads", None) for x in (k_BSGK, v_BSGK))
    rows = sharding.spec(("batch",), q_BTHK.shape[:1])
    scores = scoring.map(lambda x, axes: sharding.spec([_SPLIT.get(axis) for axis in axes], x.shape))
    y_BTHK = sharding.per_device(KERNELS[kernel], (heads, heads, heads, rows, scores), heads)(
        q_BTHK, k_BSGK, v_BSGK, mask, scoring
    )
    return sharding.along_length(y_BTHK, "batch", "length", "heads", None)[:, :, :H]


def _with_empty_heads(x: jax.Array, axes: str, parts: int) -> jax.Array:
    if "H" not in axes:
        return x
    return sharding.constrain(sharding.padded(x, axes.index("H"), parts), *map(_SPLIT_OUTSIDE.get, axes))
