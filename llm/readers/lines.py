"""A text file as numbered lines of UTF-8, which are decoded only when their record is loaded."""

import codecs
import functools
import io
import itertools
from collections.abc import Iterable, Iterator

from llm.errors import Damaged, UserError
from llm.readers import files
from llm.readers.base import BadRecord
from llm.readers.sources import REQUEST, Source

BLOCK = 1 << 18
BOM = codecs.BOM_UTF8
Line = tuple[int, int, bytes]
"""Its offset, its number among those read, and its bytes with their line end."""

_CONTINUATIONS = bytes(range(0x80, 0xC0))  # each other byte of UTF-8 starts a character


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


class Stream:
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

    def __init__(self, stream: Stream, fix: str = "Split it.") -> None:
        self._stream, self._fix = stream, fix
        self._data, self._characters = io.BytesIO(), 0

    def add(self, piece: bytes, number: int) -> None:
        self._data.write(piece)
        if self._data.tell() > files.MAX_DOCUMENT:
            self._characters += characters(piece if self._characters else self._data.getvalue())
            if self._characters > files.MAX_DOCUMENT:
                raise files.too_long(self._stream.where(number), self._fix)

    def take(self) -> bytes:
        data = self._data.getvalue()
        self._data, self._characters = io.BytesIO(), 0
        return data
