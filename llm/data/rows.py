"""Rows as they leave the corpora, each with the key from which all its noise is drawn."""

import hashlib
from typing import NamedTuple

import numpy as np

PADDING = -1  # in rows, never in `Tokens`
INNER_END = -2  # likewise: an end-of-text id that ends no document, so that no `== eos` finds it


class PairShape(NamedTuple):
    """Room for pairs in a row. A side takes its tokens, its end-of-text id, and its `framing`."""

    room: tuple[int, int]
    """For the sources and for the targets. A longer side is cut."""
    framing: tuple[int, int] = (0, 0)
    shared: bool = False
    """Sources and targets fill the row together, though each is still cut to its own room."""
    cut_source_start: bool = False


class RowShape(NamedTuple):
    """What an objective asks of the corpora."""

    stride: int
    """Tokens of plain text from the start of one row to that of the next; 0 if it takes no plain text."""
    overlap: int = 0
    """Tokens that a row also takes from the next."""
    pairs: PairShape | None = None
    others: bool = False
    copies: int | None = None
    """A row's key repeats after this many epochs."""
    inner_ends: bool = True
    """Whether it understands `INNER_END`. If not, it gets the end-of-text id there."""

    @property
    def text(self) -> int:
        return self.stride + self.overlap

    @property
    def width(self) -> int:
        return max(self.text, sum(self.pairs.room) if self.pairs else 0)


def unmarked(ids: np.ndarray, eos: int) -> np.ndarray:
    """With the end-of-text id back in place of `INNER_END`."""
    inner = ids == INNER_END
    return np.where(inner, eos, ids) if inner.any() else ids


def key(*parts: int | str) -> int:
    return int.from_bytes(
        hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest(), "little"
    )


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: it scrambles, and gives no two values the same result."""
    x = values ^ values >> 30
    x *= 0xBF58476D1CE4E5B9
    x ^= x >> 27
    x *= 0x94D049BB133111EB
    x ^= x >> 31
    return x


class Rows(NamedTuple):
    ids: np.ndarray
    """(B, N) int32. Documents end in the end-of-text id. -1 fills a row that the text does not."""
    keys: np.ndarray
    """(B,) uint64, from the seed, the corpus, the row and the epoch."""
    paired: np.ndarray
    """(B,) bool: the row's documents are a source, its target, the next source and so on."""
    languages: np.ndarray
    """(B, 2) int32: of the text or the source, and of the target."""
    others: np.ndarray | None = None
    """(B, 2N): text from elsewhere in each row's corpus."""

    @classmethod
    def of(cls, ids: np.ndarray, *name: int | str, paired: bool = False) -> "Rows":
        """Rows that come from no stream. The text from elsewhere is that of their other half."""
        keys = np.array([key(*name, row) for row in range(len(ids))], np.uint64)
        others = np.concatenate([np.roll(ids, len(ids) // 2 - n, axis=0) for n in (0, 1)], axis=1)
        return cls(ids, keys, np.full(len(ids), paired), np.zeros((len(ids), 2), np.int32), others)

    def take(self, index: np.ndarray | slice) -> "Rows":
        return Rows(*(None if x is None else x[index] for x in self))  # type: ignore[arg-type]

    def uniform(self, name: str, count: int) -> np.ndarray:
        """(B, count) numbers in [0, 1) that depend only on each row's key and on `name`.

        SplitMix64 of a counter, since a library's generators are slow to seed, and may change.
        """
        return uniform_at(self.keys[:, None], name, np.arange(count))


def uniform_at(keys: np.ndarray, name: str, places: np.ndarray) -> np.ndarray:
    """The elements of `Rows.uniform` for these rows' keys and these places, without the rest."""
    steps = places.astype(np.uint64) * 0x9E3779B97F4A7C15
    return (mix((keys ^ np.uint64(key(name))) + steps) >> 11).view(np.int64) * 2.0**-53
