"""Plain text: a document for each file, paragraph or line, or a pair for each line of two files."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from functools import partial

from llm.errors import UserError
from llm.readers.base import Document, Record, Whole
from llm.readers.files import File
from llm.readers.lines import Gathered, Line, Stream, is_blank, is_utf8, with_lf
from llm.readers.sources import Source


class Text(File):
    @property
    def seeks(self) -> bool:
        return not self.whole and self.source.seeks and is_utf8(self.options.encoding)

    @property
    def whole(self) -> bool:
        return self.options.split in (None, "file")

    def records(self, start: int = 0) -> Iterator[Record]:
        stream = Stream(self.source, self.options.encoding, start)

        def load(data: bytes, number: int) -> Document:
            return Document(stream.decode(data, number))

        if self.whole:
            yield Record(
                0, partial(load, stream.whole("Use --split paragraph or --split line.").rstrip(b"\n"), 1)
            )
        elif self.options.split == "line":
            for offset, number, line in stream.lines():
                if not is_blank(line):
                    yield Record(offset, partial(load, line.rstrip(b"\r\n"), number))
        else:
            for offset, number, data in _paragraphs(stream, start):
                yield Record(offset, partial(load, with_lf(data).removesuffix(b"\n"), number))


def _paragraphs(stream: Stream, start: int) -> Iterator[Line]:
    """A paragraph has the offset of the blank line above it, so that no seek needs to look back."""
    lines = stream.lines()
    if start:
        lines = itertools.dropwhile(lambda line: not is_blank(line[2]), lines)
    text, above, first = Gathered(stream, "Use --split line."), 0, 0
    for offset, number, line in lines:
        if not is_blank(line):
            first = first or number
            text.add(line, first)
            continue
        if first:
            yield above, first, text.take()
        above, first = offset, 0
    if first:
        yield above, first, text.take()


@dataclasses.dataclass
class Aligned(File):
    target: Source

    def __post_init__(self) -> None:
        one, other = self.source, self.target
        if os.path.samefile(one.path, other.path) if one.local and other.local else one == other:
            raise UserError(f"{one.name} is its own --target. Give the file of the other side.")

    @property
    def size(self) -> int:
        return super().size + File(self.target, self.options).size

    @property
    def stamp(self) -> str:
        return f"{super().stamp} {File(self.target, self.options).stamp}"

    @property
    def pipe(self) -> bool:
        return self.source.pipe or self.target.pipe

    def records(self, start: int = 0) -> Iterator[Record]:
        one, other = (Stream(side, self.options.encoding) for side in (self.source, self.target))

        def pair(left: bytes, right: bytes, number: int) -> Document:
            source, target = one.decode(left, number), other.decode(right, number)
            if isinstance(self.options, Whole):
                return Document("", fields={"source": source, "target": target}, where=one.where(number))
            return Document(source, target)

        offset = source_lines = target_lines = last_text = 0
        for left, right in itertools.zip_longest(_sentences(one), _sentences(other)):
            source_lines += left is not None
            target_lines += right is not None
            if is_blank(left or b"") and is_blank(right or b""):
                continue
            number = max(source_lines, target_lines)
            if left is not None and right is not None:
                # Blank lines are pairs only once text follows them.
                for _ in range(number - last_text - 1):
                    yield Record(offset, partial(Document, "", ""))
                yield Record(offset, partial(pair, left, right, number))
                offset += len(left) + len(right) + 2
            last_text = number
        if last_text > min(source_lines, target_lines):
            raise UserError(
                f"{self.name} has {source_lines:,} line(s) and {self.target.name} has {target_lines:,}, so "
                "they are not aligned. Check that they belong together, and that no line is missing or split."
            )


def _sentences(stream: Stream) -> Iterator[bytes]:
    only_cr = False
    # Scraped sentences hold stray CRs, and ending a line at one would shift every pair after it.
    for _, number, line in stream.lines(cr_ends=False):
        if not is_blank(line):
            only_cr = number == 1 and "\r" in line.decode(errors="replace").strip()
        yield line.rstrip(b"\r\n")
    if only_cr:
        raise UserError(f"{stream.where(1)}: the lines end in CR alone. Convert the file to LF or CRLF.")
