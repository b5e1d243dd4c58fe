"""cuDNN's flash attention."""

import jax
import jax.numpy as jnp

from llm.model.kernels.params import AttentionParams
from llm.model.kernels.reference import query_chunked, zero_fully_masked
from llm.model.mask import Mask

# As in JAX. cuDNN makes NaN of a larger one, where it subtracts two of them.
_MASK_VALUE = -(2.0**41)


def cudnn_attention(
    q_BTHK: jax.Array, k_BSGK: jax.Array, v_BSGK: jax.Array, mask: Mask, scoring: AttentionParams
) -> jax.Array:
    """It skips tiles by order and window, but takes the rest as a dense bias."""
    assert not scoring.dropout
    visible_BTS, bias = mask.dense(), scoring.bias(k_BSGK.shape[1], 0)
    if visible_BTS is not None and (blind_BT := mask.blind()) is not None:
        visible_BTS |= blind_BT[:, :, None]
    if visible_BTS is not None and bias is not None:
        # Joined before the cast, so that the bias's gradient is summed over rows in float32.
        bias, visible_BTS = jnp.where(visible_BTS[:, None], bias, _MASK_VALUE), None
    y_BTHK = jax.nn.dot_product_attention(
        q_BTHK,
        k_BSGK,
        v_BSGK,
        bias=None if bias is None else bias.astype(q_BTHK.dtype),
        mask=None if visible_BTS is None else visible_BTS[:, None],
        scale=scoring.scale,
        is_causal=mask.causal,
        local_window_size=None if mask.window is None else (mask.window - 1, 0),
        implementation="cudnn",
    )
    return zero_fully_masked(y_BTHK, mask)


def most_documents(length: int) -> int:
    """In a sequence, for the fast path. cuDNN keeps a number for each head, token and document."""
    return min(max(16, length // 64), 128)


def cudnn_packed_attention(
    q_BTHK: jax.Array, k_BSGK: jax.Array, v_BSGK: jax.Array, mask: Mask, scoring: AttentionParams
) -> jax.Array:
    """Gives cuDNN each document's place in its row, not a mask. JAX has only a private function for that."""
    segments_BT = mask.key_segments
    if segments_BT is None or mask.is_cross or mask.key_ranks is not None or jax.tree.leaves(scoring):
        return cudnn_attention(q_BTHK, k_BSGK, v_BSGK, mask, scoring)
    from jax._src.cudnn import fused_attention_stablehlo as lib

    edges_BM, lengths_BM, whole = _documents(jnp.asarray(segments_BT))

    def packed(q_BTHK: jax.Array, *keys_and_values: jax.Array) -> jax.Array:
        # Some versions of JAX find the keys by the queries' stride, so there must be as many of them.
        k, v = (jnp.repeat(x, q_BTHK.shape[2] // x.shape[2], axis=2) for x in keys_and_values)
        return lib.dot_product_attention(
            *(q_BTHK, k, v),
            q_seqlen=lengths_BM,
            kv_seqlen=lengths_BM,
            q_offsets=edges_BM,
            kv_offsets=edges_BM,
            scale=scoring.scale,
            mask_type=lib.MaskType.PADDING_CAUSAL if mask.causal else lib.MaskType.PADDING,
            sliding_window_length=mask.window,
        )

    slowly = jax.checkpoint(lambda q, k, v: query_chunked(q, k, v, mask, scoring))
    return jax.lax.cond(whole, packed, slowly, q_BTHK, k_BSGK, v_BSGK)


def _documents(segments_BT: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each row's starts and its lengths, filled up with -1, and whether they say all that the segments do.

    They do not if a row has too many documents, or one that is in several pieces. Padding is a document.
    """
    T, M = segments_BT.shape[1], most_documents(segments_BT.shape[1])
    opens_BT = (segments_BT != jnp.roll(segments_BT, 1, axis=1)).at[:, 0].set(True)
    edges = jax.vmap(lambda opens_T: jnp.flatnonzero(opens_T, size=M + 1, fill_value=T))(opens_BT)
    lengths_BM = jnp.diff(edges, axis=1)
    used_BM, ids_BM = lengths_BM > 0, jnp.take_along_axis(segments_BT, edges[:, :M], axis=1, mode="clip")
    repeated = (ids_BM[:, :, None] == ids_BM[:, None, :]) & used_BM[:, :, None] & jnp.tri(M, k=-1, dtype=bool)
    whole = (edges[:, M] == T).all() & ~repeated.any()
    return jnp.where(edges < T, edges, -1), jnp.where(used_BM, lengths_BM, -1), whole
