"""A text file as numbered lines of UTF-8, which are decoded only when their record is loaded.

Plain text: a document for each file, paragraph or line, or a pair for each line of two files.

CoNLL: a word on each line, with its tag last, and a blank line after each sentence.
"""

import codecs
import dataclasses
import functools
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial

from llm.errors import Damaged, UserError
from llm.readers.base import MAX_DOCUMENT, BadRecord, Document, File, Record, Whole, too_long
from llm.readers.sources import REQUEST, Source

BLOCK = 1 << 18
BOM = codecs.BOM_UTF8
Line = tuple[int, int, bytes]
"""Its offset, its number among those read, and its bytes with their line end."""

_CONTINUATIONS = bytes(range(0x80, 0xC0))  # each other byte of UTF-8 starts a character

_HEAD = 1 << 14
_SPACES = re.compile(r" +")  # a no-break space is part of a word
_ENDS_IN_TAG = re.compile(r"\t|\s(O|[BIESLU]-\S+)\s*$")
_HEADER = re.compile(r"(word|token)\s(.*\s)?(\w*tag|label|ner)", re.IGNORECASE)


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def not_text(where: str, encoding: str) -> str:
    return (
        f"{where}: not {encoding} text. "
        "If it is text, name its encoding, as in --encoding cp1252 or --encoding utf-16."
    )


def line_ends(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def is_blank(line: bytes) -> bool:
    if line and 32 < line[0] < 127:
        return False
    return not line.decode(errors="replace").strip()


def characters(data: bytes) -> int:
    return len(data) if data.isascii() else len(data.translate(None, _CONTINUATIONS))


class LineReader:
    """One pass over a file, as UTF-8 whatever its `encoding`. Only a file of UTF-8 can have a `start`.

    Lines stay bytes, so that their offsets are the file's, and the JSON parser takes them without a copy.
    """

    def __init__(self, source: Source, encoding: str, start: int = 0, ahead: int = REQUEST) -> None:
        self.source, self._encoding, self._start = source, encoding, start
        self._origin = max(0, start - 1)  # one byte back shows whether a line begins at `start`
        blocks = _blocks(source, self._origin, ahead)
        self.blocks = blocks if is_utf8(encoding) else self._recoded(blocks)

    def _recoded(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        number = 1
        try:
            for text in codecs.iterdecode(blocks, self._encoding, "surrogateescape"):
                number += text.count("\n")
                yield text.encode(errors="surrogatepass")  # a bad byte stays bad, and costs only its record
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise UserError(not_text(self.where(number), self._encoding)) from None

    def peek(self, size: int) -> bytes:
        """The first `size` bytes, which stay to be read."""
        head = b""
        while len(head) < size and (block := next(self.blocks, None)):
            head += block
        self.blocks = itertools.chain([head] if head else [], self.blocks)
        return head[:size]

    def whole(self, fix: str = "Split it.") -> bytes:
        """All of it, with LF for line ends and without BOMs."""
        gathered = Gathered(self, fix)
        for block in self.blocks:
            gathered.add(block, 1)
        return with_lf(gathered.take()).removeprefix(BOM).replace(b"\n" + BOM, b"\n")

    def lines(self, cr_ends: bool = True) -> Iterator[Line]:
        """Those that begin at or after `start`, without their BOMs."""
        numbered = itertools.chain.from_iterable(self._numbered(cr_ends))
        return itertools.islice(numbered, 1, None) if self._start else numbered

    def _numbered(self, cr_ends: bool) -> Iterator[Iterable[Line]]:
        """The lines of a block at a time, so that no Python code runs for each."""
        offset, number, begun = self._origin, 1, Gathered(self)
        for block in itertools.chain(_keep_crlf(self.blocks), [b""]):
            if cr_ends and b"\r" in block:
                lines = block.splitlines(keepends=True)
            else:
                lines = io.BytesIO(block).readlines() or [b""]
            ended = not block or block.endswith((b"\n", b"\r") if cr_ends else b"\n")
            rest = b"" if ended else lines.pop()
            if lines:
                begun.add(lines[0], number)
                lines[0] = begun.take()
            if lines and lines[0]:
                offsets = list(itertools.accumulate(map(len, lines), initial=offset))
                bare = map(bytes.removeprefix, lines, itertools.repeat(BOM))  # `cat` leaves them anywhere
                yield zip(offsets, itertools.count(number), bare)
                offset, number = offsets[-1], number + len(lines)
            begun.add(rest, number)

    def decode(self, data: bytes, number: int) -> str:
        """`data` begins on the line `number`."""
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            message = not_text(self.where(number + data.count(b"\n", 0, error.start)), self._encoding)
            # If not even the file's first character decodes, --encoding is the likely cause.
            raise (UserError if (number, error.start) == (1, 0) else BadRecord)(message) from None

    def where(self, number: int) -> str:
        return f"{self.source.name}:{number + self._lines_before}"

    @functools.cached_property
    def _lines_before(self) -> int:
        """Counted only when a message needs it, since it takes reading all that was passed over."""
        count, left = 0, self._origin + 1
        if self._origin:
            for block in _keep_crlf(_blocks(self.source, 0, REQUEST)):
                count += line_ends(block[:left])
                if left <= len(block):
                    return count - block[:left].endswith((b"\n", b"\r"))  # that one ends the first line read
                left -= len(block)
        return count


def _blocks(source: Source, origin: int, ahead: int) -> Iterator[bytes]:
    number = 1
    try:
        with source.open(ahead) as file:
            if origin:
                file.seek(origin)
            while block := file.read1(BLOCK):  # type: ignore[attr-defined]
                if source.compression:
                    number += block.count(b"\n")
                yield block
    except Damaged as error:
        if source.compression:
            raise at_line(error, source, number) from None
        raise


def at_line(error: Damaged, source: Source, number: int) -> Damaged:
    return Damaged(str(error).replace(source.name, f"{source.name}:{number}", 1))


def _keep_crlf(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """No block is empty, or ends between CR and LF."""
    held = b""
    for block in blocks:
        block, held = held + block, b""
        if block.endswith(b"\r"):
            block, held = block[:-1], b"\r"
        if block:
            yield block
    if held:
        yield held


class Gathered:
    """The pieces of a line or a document, in far less memory than a list, and refused past the limit."""

    def __init__(self, stream: LineReader, fix: str = "Split it.") -> None:
        self._stream, self._fix = stream, fix
        self._data, self._characters = io.BytesIO(), 0

    def add(self, piece: bytes, number: int) -> None:
        self._data.write(piece)
        if self._data.tell() > MAX_DOCUMENT:
            self._characters += characters(piece if self._characters else self._data.getvalue())
            if self._characters > MAX_DOCUMENT:
                raise too_long(self._stream.where(number), self._fix)

    def take(self) -> bytes:
        data = self._data.getvalue()
        self._data, self._characters = io.BytesIO(), 0
        return data


class Text(File):
    @property
    def seeks(self) -> bool:
        return not self.whole and self.source.seeks and is_utf8(self.options.encoding)

    @property
    def whole(self) -> bool:
        return self.options.split in (None, "file")

    def records(self, start: int = 0) -> Iterator[Record]:
        stream = LineReader(self.source, self.options.encoding, start)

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


def _paragraphs(stream: LineReader, start: int) -> Iterator[Line]:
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
        one, other = (LineReader(side, self.options.encoding) for side in (self.source, self.target))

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


def _sentences(stream: LineReader) -> Iterator[bytes]:
    only_cr = False
    # Scraped sentences hold stray CRs, and ending a line at one would shift every pair after it.
    for _, number, line in stream.lines(cr_ends=False):
        if not is_blank(line):
            only_cr = number == 1 and "\r" in line.decode(errors="replace").strip()
        yield line.rstrip(b"\r\n")
    if only_cr:
        raise UserError(f"{stream.where(1)}: the lines end in CR alone. Convert the file to LF or CRLF.")


def has_conll_columns(stream: LineReader) -> bool:
    """As against a sentence on each line."""
    lines = [line for line in stream.peek(_HEAD).decode(errors="replace").splitlines() if line.strip()]
    return 2 * sum(len(line.split()) == 1 or bool(_ENDS_IN_TAG.search(line)) for line in lines) > len(lines)


def conll_sentences(stream: LineReader) -> Iterator[tuple[dict[str, list[str]], str]]:
    """Each one's `tokens`, its `tags` if the lines have several columns, and where it starts."""
    width = 0
    for blank, group in itertools.groupby(_lines(stream), lambda line: not line[1]):
        lines = [] if blank else list(itertools.dropwhile(lambda line: _is_remark(line[1]), group))
        if not width and lines and _HEADER.fullmatch(lines[0][1].strip()):
            lines = lines[1:]
        if not lines:
            continue
        rows = [line.split("\t") if "\t" in line else _SPACES.split(line.lstrip(" ")) for _, line in lines]
        width, where = width or len(rows[0]), stream.where(lines[0][0])
        for (number, _), row in zip(lines, rows, strict=True):
            if len(row) != width:
                raise UserError(
                    f"{stream.where(number)}: {len(row)} column(s), where the first word has {width}. "
                    "Give a word and its tag on each line, and a blank line after each sentence."
                )
        words = [row[0].strip(" ") for row in rows]
        if width > 2 and len(words) > 4 and words == [str(n + 1) for n in range(len(words))]:
            raise UserError(
                f"{where}: the first column numbers the words. Remove it, so that they come first."
            )
        yield {"tokens": words} | ({"tags": [row[-1].strip() for row in rows]} if width > 1 else {}), where


def _lines(stream: LineReader) -> Iterator[tuple[int, str]]:
    for _, number, data in stream.lines():
        line = stream.decode(data, number).rstrip()
        yield number, "" if line.startswith("-DOCSTART-") else line


def _is_remark(line: str) -> bool:
    """Above a sentence. `#` may also be a word."""
    return line.startswith("# ") and ("=" in line or ":" in line) and not _ENDS_IN_TAG.search(line)
