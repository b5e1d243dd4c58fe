"""Packing a corpus's pairs into rows. Part of the run format, like `order.py`."""

import weakref
from typing import NamedTuple

import numpy as np

from llm.data.corpus import Corpus
from llm.data.rows import PADDING, PairShape


class Packing(NamedTuple):
    starts: np.ndarray
    """Where each row starts in the training text, and where the last one ends."""
    cut: int
    """Pairs with a side that is too long."""


_packed: "weakref.WeakKeyDictionary[Corpus, dict[PairShape, Packing]]" = weakref.WeakKeyDictionary()


def packing(corpus: Corpus, shape: PairShape) -> Packing:
    """Each row takes the next pairs, in input order, for as long as they fit. Kept as long as the corpus."""
    known = _packed.setdefault(corpus, {})
    if shape not in known:
        known[shape] = _pack(corpus, shape)
    return known[shape]


def _pack(corpus: Corpus, shape: PairShape) -> Packing:
    starts, cut = [np.zeros(1, np.int64)], 0
    for lengths_N2 in corpus.train_pairs():
        starts.append(starts[-1][-1] + _row_ends(lengths_N2, shape))
        cut += int((lengths_N2 + shape.framing > shape.room).any(1).sum())
    return Packing(np.concatenate(starts), cut)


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


def fitted(ids: np.ndarray, eos: int, shape: PairShape) -> np.ndarray:
    """One row's pairs, with each side that is too long cut."""
    ends = np.flatnonzero(ids == eos)
    lengths = np.diff(ends, prepend=-1)
    excess = lengths - np.resize(np.subtract(shape.room, shape.framing), len(ends))
    kept = np.ones(len(ids), bool)
    for n in np.flatnonzero(excess > 0):
        first = ends[n] - (lengths[n] - 1 if shape.cut_source_start and n % 2 == 0 else excess[n])
        kept[first : first + excess[n]] = False
    return ids[kept]


def packed_rows(ids: np.ndarray, eos: int, shape: PairShape, width: int) -> np.ndarray:
    """Whole pairs, packed as a corpus's are."""
    lengths_N2 = np.diff(np.flatnonzero(ids == eos), prepend=-1).reshape(-1, 2)
    rows = [fitted(row, eos, shape) for row in np.split(ids, _row_ends(lengths_N2, shape)[:-1])]
    return np.stack([np.pad(row, (0, width - len(row)), constant_values=PADDING) for row in rows])
