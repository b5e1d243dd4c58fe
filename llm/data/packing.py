"""Runs inside packed rows: documents, sentences, words. Everything works on all the rows at once."""

import math
from typing import Any

import numpy as np

from llm.data.rows import PADDING, RowShape
from llm.types import Tokens


def places(x_BT: np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.arange(x_BT.shape[1], dtype=np.int32), x_BT.shape[:2])


def previous(x_BT: np.ndarray, first: int) -> np.ndarray:
    return np.concatenate([np.full_like(x_BT[:, :1], first), x_BT[:, :-1]], axis=1)


def changes(x_BT: np.ndarray) -> np.ndarray:
    """Where a run of equal values opens."""
    return (x_BT != previous(x_BT, 0)) | (places(x_BT) == 0)


def starts(opens_BT: np.ndarray) -> np.ndarray:
    """The place where each token's run opens."""
    return np.maximum.accumulate(places(opens_BT) * opens_BT, axis=1)


def sizes(opens_BT: np.ndarray) -> np.ndarray:
    """The length of each token's run."""
    closes_BT = np.roll(opens_BT, -1, axis=1)
    return opens_BT.shape[1] - starts(closes_BT[:, ::-1])[:, ::-1] - starts(opens_BT)


def at(x_BT: np.ndarray, index_BP: np.ndarray) -> np.ndarray:
    """Each row's values at its own places, which are clipped to the row."""
    B, T = x_BT.shape
    return x_BT.take(np.clip(index_BP, 0, T - 1) + np.arange(B)[:, None] * T)


def filled(shape: tuple[int, int], fill: int | tuple[int, ...], dtype: Any = np.int32) -> np.ndarray:
    """`np.full`, which is slow for a tuple. That adds a last axis."""
    return np.tile(np.array(fill, dtype), math.prod(shape)).reshape(*shape, *np.shape(fill))


def compact(kept_BT: np.ndarray, x_BT: np.ndarray, width: int, fill: int | tuple[int, ...]) -> np.ndarray:
    """Each row's first `width` kept values, and then `fill`. The values may have one more axis."""
    return interleave(width, fill, (kept_BT, x_BT))


def interleave(width: int, fill: int | tuple[int, ...], *slots: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Each place gives, in turn, the values of those slots that it keeps: a way to insert and delete."""
    counts_BT = sum((kept_BT for kept_BT, _ in slots[1:]), slots[0][0].astype(np.int32))
    next_BT = counts_BT.cumsum(1, dtype=np.int32) - counts_BT
    firsts_B1 = np.arange(len(next_BT))[:, None] * width
    result = filled((len(next_BT), width), fill, np.result_type(*(x for _, x in slots)))
    for kept_BT, x_BT in slots:
        sources = np.flatnonzero(kept_BT & (next_BT < width))
        _items(result)[(firsts_B1 + next_BT).take(sources)] = _items(x_BT, result.dtype).take(sources)
        next_BT += kept_BT
    return result


def _items(x_BT: np.ndarray, dtype: Any = None) -> np.ndarray:
    """One element for each place, whatever axes follow: NumPy is slow over a short last axis."""
    x_BT = np.ascontiguousarray(x_BT, dtype)
    return x_BT.reshape(-1).view(f"V{x_BT.itemsize * math.prod(x_BT.shape[2:])}")


def documents(ids_BT: np.ndarray, eos: int) -> np.ndarray:
    """Segments from 1, each closed by its end-of-text id; 0 for padding."""
    return previous(ids_BT == eos, True).cumsum(1, dtype=np.int32) * (ids_BT != PADDING)


def pack(ids_BT: np.ndarray, eos: int, mask_documents: bool, bos: int | None = None) -> Tokens:
    """Positions and segments for a decoder's rows.

    An end-of-text token opens the document after it. So it predicts that document's first token, the last
    token predicts the next end-of-text, and no target needs anything outside its own segment.

    A model with a `bos` token reads that in its place, and in place of each row's first token, since it
    never runs without one. The targets are the same either way.
    """
    places_BT, real_BT = places(ids_BT), ids_BT != PADDING
    ids_BT = np.where(real_BT, ids_BT, eos)
    opens_BT = (ids_BT == eos) | (places_BT == 0)
    if bos is not None:
        ids_BT[opens_BT] = bos
    if not mask_documents:
        return Tokens(ids_BT, places_BT)
    return Tokens(ids_BT, places_BT - starts(opens_BT), np.cumsum(opens_BT, axis=1, dtype=np.int32) * real_BT)


def validation_rows(ids: np.ndarray, eos: int, shape: RowShape) -> np.ndarray:
    """Rows shaped like the stream's. With an overlap of one, each of `ids` is a target exactly once."""
    if shape.overlap == 1:
        ids, rows = np.concatenate([[eos], ids]), -(-len(ids) // shape.stride)
    else:
        rows = max(1, (len(ids) - shape.overlap) // shape.stride)  # padding only if there is no whole row
    text = np.pad(ids.astype(np.int32), (0, shape.text), constant_values=PADDING)
    text_BT = text[np.arange(rows)[:, None] * shape.stride + np.arange(shape.text)]
    return np.pad(text_BT, ((0, 0), (0, shape.width - shape.text)), constant_values=PADDING)
