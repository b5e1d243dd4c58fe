"""Padding and length buckets: few shapes, since each shape is compiled."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from llm.types import Batch, Tokens

Ids = Sequence[int]

_SHORTEST = 32
_TOKENS = 2048  # in one pass, for each part into which the mesh splits the rows


def rounded(count: int, least: int = 16) -> int:
    """Up to a multiple of `least`, and to one of four sizes in each doubling."""
    unit = max(least, 1 << max(0, (count - 1).bit_length() - 3))
    return max(1, -(-count // unit)) * unit


def batches(lengths: Sequence[int], tokens: int, most: int, multiple: int) -> Iterator[tuple[list[int], int]]:
    """The longest first: the numbers of a batch's members, and its rows, which may be more.

    A batch holds about `tokens`, in at most `most` rows. Devices split it if it has a `multiple` of them.
    """
    order, first = sorted(range(len(lengths)), key=lambda n: -lengths[n]), 0
    while first < len(order):
        rows = max(1, min(most, tokens // rounded(lengths[order[first]]), rounded(len(order), 1)))
        rows = -(-rows // multiple) * multiple if rows > multiple else rows
        yield order[first : first + rows], rows
        first += rows


def padded(
    sequences: Sequence[Ids], rows: int, length: int, kind: int | None = None, left: bool = False
) -> Tokens:
    """Spare rows repeat the last. `kind` is every token's type."""
    ids, positions, segments = np.zeros((3, rows, length), np.int32)
    for row in range(rows):
        own = sequences[min(row, len(sequences) - 1)]
        places = slice(length - len(own), length) if left else slice(len(own))
        ids[row, places], positions[row, places], segments[row, places] = own, range(len(own)), 1
    return Tokens(ids, positions, segments, None if kind is None else np.full_like(ids, kind))


def _filled(batch: Batch, rows: int) -> Batch:
    return jax.tree.map(lambda x: np.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1)), batch)


def _power_of_two(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()
