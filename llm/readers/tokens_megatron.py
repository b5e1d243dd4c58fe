"""The .idx file that says where the documents of a Megatron .bin are."""

import bisect
import dataclasses
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llm.errors import UserError
from llm.readers.sources import Source

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQ")
# Megatron-LM, GPT-NeoX and fairseq agree on these; 9 and 10 are fairseq's alone. 6 and 7 are floats.
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_BLOCK = 1 << 16  # entries read at once


class _Array(NamedTuple):
    """One of the index's arrays, which may be too long to hold."""

    source: Source
    start: int
    width: int
    length: int

    def read(self, first: int, count: int) -> list[int]:
        at, count = self.start + first * self.width, min(count, self.length - first)
        return np.frombuffer(self.source.read(at, at + count * self.width), f"<i{self.width}").tolist()

    def at(self, place: int) -> int:
        return self.read(place, 1)[0]

    def values(self, first: int) -> Iterator[int]:
        for place in range(first, self.length, _BLOCK):
            yield from self.read(place, _BLOCK)


@dataclasses.dataclass(frozen=True)
class Index:
    source: Source
    type: np.dtype
    tokens: int
    lengths: _Array
    """Each sequence's tokens."""
    pointers: _Array
    """Each sequence's first byte."""
    firsts: _Array
    """Each document's first sequence, and then the end. Sequences past the last entry stand alone."""

    @classmethod
    def open(cls, source: Source, tokens: Source) -> "Index":
        head = source.read(0, _HEADER.size + 8)
        if head.startswith(b"TNTIDX"):
            raise UserError(
                f"{source.name} was made with --dataset-impl lazy or cached, which cannot be read. "
                "Make it again with --dataset-impl mmap, or give the text."
            )
        if not _MAGIC.startswith(head[: len(_MAGIC)]):
            raise UserError(f"{source.name} is not a Megatron index. Leave it out, or move it away.")
        _, version, code, count, documents = struct.unpack(f"{_HEADER.format}Q", head.ljust(34, b"\0"))
        start = _HEADER.size + 8
        if source.size == _HEADER.size + 12 * count:  # fairseq's, which knows nothing of documents
            start, documents = _HEADER.size, 0
        if source.size != (expected := start + 12 * count + 8 * documents):
            raise UserError(
                f"{source.name} has {source.size:,} bytes where its header calls for {expected:,}. "
                "It is cut short, or holds more than text. Copy it again, or give the text."
            )
        if version != 1 or code not in _TYPES:
            raise UserError(
                f"{source.name} has version {version} and type code {code}. "
                "Only version 1 with integer ids can be read; give the text instead."
            )
        index = cls(
            source,
            np.dtype(_TYPES[code]),
            tokens.size // np.dtype(_TYPES[code]).itemsize,
            _Array(source, start, 4, count),
            _Array(source, start + 4 * count, 8, count),
            _Array(source, start + 12 * count, 8, documents),
        )
        last = count - 1
        end = index.pointers.at(last) + index.lengths.at(last) * index.type.itemsize if count else 0
        if end != tokens.size:
            raise UserError(
                f"{tokens.name} has {tokens.size:,} bytes, and {source.name} describes {end:,}. "
                "One is cut short, or they are not a pair. Copy both again."
            )
        if (count and index.pointers.at(0)) or (documents and index.firsts.at(0)):
            raise index._damaged(0)
        return index

    def spans(self, token: int) -> Iterator[tuple[int, int]]:
        """Where documents start and end, in tokens, from the last that starts before `token`."""
        count, width = self.lengths.length, self.type.itemsize
        before = max(0, bisect.bisect_left(range(count), token * width, key=self.pointers.at) - 1)
        listed = range(self.firsts.length)
        document = bisect.bisect_right(listed, before, key=self.firsts.at) - 1 if before else 0
        first = self.firsts.at(document) if before and document + 1 in listed[1:] else before
        if not 0 <= first <= before:
            raise self._damaged(before)
        sequences = zip(self.lengths.values(first), self.pointers.values(first), strict=True)
        end = self.pointers.at(first) // width if count else 0
        ends = self.firsts.values(document + 1)
        # Old merging tools left the list of documents short, which trainers that read sequences never saw.
        while (last := next(ends, None if first == count else first + 1)) is not None:
            if not first <= last <= count:
                raise self._damaged(first)
            start = end
            for length, pointer in itertools.islice(sequences, last - first):
                if not 0 <= length <= self.tokens - end or pointer != end * width:
                    raise self._damaged(first)
                end += length
            yield start, end
            first = last

    def _damaged(self, sequence: int) -> UserError:
        return UserError(f"{self.source.name} is damaged near sequence {sequence:,}. Copy or make it again.")
