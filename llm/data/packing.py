"""Runs inside packed rows: documents, sentences, words. Everything works on all the rows at once.

Packing a corpus's pairs into rows. Part of the run format, like `order.py`.
"""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from llm.data.corpus import Corpus
from llm.data.rows import PADDING, PairShape, RowShape
from llm.types import Tokens

_packed: "weakref.WeakKeyDictionary[Corpus, dict[PairShape, PairPacking]]" = weakref.WeakKeyDictionary()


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


class PairPacking(NamedTuple):
    starts: np.ndarray
    """Where each row starts in the training text, and where the last one ends."""
    cut: int
    """Pairs with a side that is too long."""


def pair_packing(corpus: Corpus, shape: PairShape) -> PairPacking:
    """Each row takes the next pairs, in input order, for as long as they fit. Kept as long as the corpus."""
    known = _packed.setdefault(corpus, {})
    if shape not in known:
        known[shape] = _pack(corpus, shape)
    return known[shape]


def _pack(corpus: Corpus, shape: PairShape) -> PairPacking:
    starts, cut = [np.zeros(1, np.int64)], 0
    for lengths_N2 in corpus.train_pairs():
        starts.append(starts[-1][-1] + _row_ends(lengths_N2, shape))
        cut += int((lengths_N2 + shape.framing > shape.room).any(1).sum())
    return PairPacking(np.concatenate(starts), cut)


def _row_ends(lengths_N2: np.ndarray, shape: PairShape) -> np.ndarray:
    sizes, room = np.minimum(lengths_N2 + shape.framing, shape.room), np.array(shape.room)
    if shape.shared:
        sizes, room = sizes.sum(1, keepdims=True), room.sum(keepdims=True)
    sums = sizes.cumsum(0)
    reaches = [np.searchsorted(sums[:, n], (sums - sizes + room)[:, n], "right") for n in range(len(room))]
    following, ends = np.min(reaches, axis=0).tolist(), [0]
    while ends[-1] < len(following):
        ends.append(following[ends[-1]])
    return lengths_N2.sum(1).cumsum()[np.array(ends[1:]) - 1]


def truncate_pairs(ids: np.ndarray, eos: int, shape: PairShape) -> np.ndarray:
    """One row's pairs, with each side that is too long cut."""
    ends = np.flatnonzero(ids == eos)
    lengths = np.diff(ends, prepend=-1)
    excess = lengths - np.resize(np.subtract(shape.room, shape.framing), len(ends))
    kept = np.ones(len(ids), bool)
    for n in np.flatnonzero(excess > 0):
        first = ends[n] - (lengths[n] - 1 if shape.cut_source_start and n % 2 == 0 else excess[n])
        kept[first : first + excess[n]] = False
    return ids[kept]


def pack_pairs(ids: np.ndarray, eos: int, shape: PairShape, width: int) -> np.ndarray:
    """Whole pairs, packed as a corpus's are."""
    lengths_N2 = np.diff(np.flatnonzero(ids == eos), prepend=-1).reshape(-1, 2)
    rows = [truncate_pairs(row, eos, shape) for row in np.split(ids, _row_ends(lengths_N2, shape)[:-1])]
    return np.stack([np.pad(row, (0, width - len(row)), constant_values=PADDING) for row in rows])
