"""Cutting inputs into parts that do not depend on the workers, and dealing the parts out to any number."""

import collections
import itertools
import sys
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from llm.readers.base import File, Input, Record

_PARTS = 256
_MIN_BYTES, _MAX_BYTES = 1 << 23, 1 << 29
_Done = Container[tuple[int, int | None]]


class Group(NamedTuple):
    """Small inputs that make one part together, or a large one with a part for each stretch of offsets."""

    inputs: Sequence[Input]
    start: int
    size: int


class Part:
    """Iterate over it once, to its end, before asking for the next."""

    def __init__(self, group: int, stretch: int, cursor: "_Cursor") -> None:
        self.group, self.stretch, self._cursor = group, stretch, cursor
        self.following: int | None = None
        """Once it is read: the group's next stretch that has a record, if any."""

    @property
    def input(self) -> Input:
        """Of the record that was yielded last."""
        return self._cursor.input

    def __iter__(self) -> Iterator[Record]:
        yield from self._cursor.take(self.stretch)
        self.following = self._cursor.stretch


class _Cursor:
    """The inputs' records, with the next one drawn already. Without `stretch_bytes`, all are in stretch 0."""

    def __init__(self, inputs: Sequence[Input], start: int = 0, stretch_bytes: int = sys.maxsize) -> None:
        self._records = itertools.chain.from_iterable(self._open(each, start) for each in inputs)
        self._bytes, self._next = stretch_bytes, next(self._records, None)

    def _open(self, each: Input, start: int) -> Iterator[Record]:
        self.input = each
        return each.records(start)

    @property
    def stretch(self) -> int | None:
        return self._next.offset // self._bytes if self._next else None

    def take(self, stretch: int) -> Iterator[Record]:
        end = (stretch + 1) * self._bytes
        for record in itertools.chain([self._next] if self._next else [], self._records):
            if record.offset >= end:
                self._next = record
                return
            yield record
        self._next = None


class Plan:
    """Parts are in input order when sorted by group and stretch. Each group has a stretch 0."""

    def __init__(self, inputs: Sequence[Input], part_bytes: int | None = None) -> None:
        self.size = sum(max(1, each.size) for each in inputs)
        # A power of two, so that mending a line in one file rarely moves the cuts in the others.
        usual = min(_MAX_BYTES, max(_MIN_BYTES, 1 << (self.size // _PARTS).bit_length()))
        self.part_bytes = part_bytes or usual
        self.piped = any(isinstance(each, File) and each.pipe for each in inputs)
        """Then only this process can read it."""
        self.groups: list[Group] = []
        members: list[Input] = []
        start = size = 0
        for each in inputs:
            if members and size + each.size > self.part_bytes:
                self.groups.append(Group(members, start, size))
                members, start, size = [], start + size, 0
            members.append(each)
            size += max(1, each.size)
        self.groups.append(Group(members, start, size))

    @property
    def expected_parts(self) -> int:
        return sum(-(-group.size // self.part_bytes) if self._is_cut(group) else 1 for group in self.groups)

    def _is_cut(self, group: Group) -> bool:
        if len(group.inputs) != 1 or group.size <= self.part_bytes:
            return False
        return not (isinstance(group.inputs[0], File) and group.inputs[0].whole)

    def parts(self, worker: int = 0, workers: int = 1, done: _Done = ()) -> Iterator[Part]:
        """A worker's parts, but for those that are `done`: (group, stretch), or (group, None) for all.

        Each worker has an equal span of the input, so a file is opened by many only where files are few.
        """
        for number, group in enumerate(self.groups):
            first, last = (at * workers for at in (group.start, group.start + group.size))
            if (number, None) in done or first >= (worker + 1) * self.size or last <= worker * self.size:
                continue
            if not self._is_cut(group):
                if self._in_turn(group, 0, workers) == worker and (number, 0) not in done:
                    yield Part(number, 0, _Cursor(group.inputs))
            elif group.inputs[0].seeks:
                yield from self._by_seeking(number, worker, workers, done)
            else:
                yield from self._from_start(number, worker, workers, done)

    def _by_seeking(self, number: int, worker: int, workers: int, done: _Done) -> Iterator[Part]:
        """A worker's stretches follow one another, so that it opens the file once and reads straight on."""
        group, cursor = self.groups[number], None
        for stretch in range(group.size // self.part_bytes + 1):
            begin = stretch * self.part_bytes
            middle = min(begin + self.part_bytes // 2, (begin + group.size - 1) // 2)
            if (group.start + middle) * workers // self.size != worker or (number, stretch) in done:
                continue
            if cursor is None or (cursor.stretch is not None and cursor.stretch < stretch):
                cursor = _Cursor(group.inputs, begin, self.part_bytes)
            if stretch in (0, cursor.stretch):
                yield Part(number, stretch, cursor)

    def _from_start(self, number: int, worker: int, workers: int, done: _Done) -> Iterator[Part]:
        """The file's size is only an estimate, so the workers that share it take turns."""
        group = self.groups[number]
        cursor = _Cursor(group.inputs, 0, self.part_bytes)
        stretch: int | None = 0
        while stretch is not None:
            if self._in_turn(group, stretch, workers) == worker and (number, stretch) not in done:
                yield Part(number, stretch, cursor)
            collections.deque(cursor.take(stretch), maxlen=0)
            stretch = cursor.stretch

    def _in_turn(self, group: Group, stretch: int, workers: int) -> int:
        length = group.size * workers
        place = (min(length, self.size) // 2 + stretch * self.size) % length
        return (group.start * workers + place) // self.size
