"""JSON: a record on each line, or an array of them, or objects that take several lines each."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson

from llm.errors import UserError
from llm.readers import fields
from llm.readers.base import MAX_DOCUMENT, BadRecord, Document, File, Options, Record, Whole, too_long
from llm.readers.text import BOM, Line, LineReader, characters, is_blank, is_utf8, line_ends

_HEAD = 1 << 16
_LARGE = 1 << 24  # orjson reserves a dozen times its input, and keeps the memory
_HALF = re.compile("[\ud800-\udfff]")
_GAP = re.compile(r"(?:[ \t\r\n,]++|\xef\xbb\xbf)*+")
_TOKEN = 16  # no number's ending, literal or escape is longer


class _Shape(NamedTuple):
    """What a file's first record says of the rest."""

    options: Options
    strings: bool
    guessed: bool
    """The text's field was taken because there was no other."""


class Json(File):
    @functools.cached_property
    def seeks(self) -> bool:
        return self.source.seeks and is_utf8(self.options.encoding) and _has_lines(self._top())

    @functools.cached_property
    def _shape(self) -> _Shape | None:
        stream = self._top()
        return next(filter(None, (self._settle(stream, *line[1:]) for line in stream.lines())), None)

    def _top(self) -> LineReader:
        return LineReader(self.source, self.options.encoding, ahead=_HEAD)

    def _settle(self, stream: LineReader, number: int, data: bytes) -> _Shape | None:
        try:
            value, _ = _parse(stream, data, number)
        except BadRecord:
            return None
        if not isinstance(value, dict | str):
            return None
        first = value if isinstance(value, dict) else {"text": value}
        options = fields.settle(first, self.options, stream.where(number))
        guessed = self.options.text_field is None and fields.find_key(first, "text") is None
        guessed &= not isinstance(options, Whole)
        return _Shape(options, first is not value, guessed)

    def records(self, start: int = 0) -> Iterator[Record]:
        stream = LineReader(self.source, self.options.encoding, start)
        shape = self._shape if start else None
        load = _loader(stream, shape)
        for offset, number, data in stream.lines() if start or _has_lines(stream) else _values(stream):
            if data[:1] == b"{" or not is_blank(data):
                if not (shape or start):
                    shape = self._settle(stream, number, data)
                    load = _loader(stream, shape)
                yield Record(offset, functools.partial(load, data, number))


def _has_lines(stream: LineReader) -> bool:
    head = stream.peek(_HEAD).removeprefix(BOM).lstrip()
    if head.startswith(b"["):
        return False
    lines = [line.rstrip() for line in head.splitlines() if line.strip()]
    if len(lines) < 2 or not head.startswith(b"{"):
        return True
    # A first line that is merely broken is followed by one that starts a record.
    return lines[0].endswith(b"}") or (lines[1].startswith(b'{"') and not lines[0].endswith(b"["))


def _values(stream: LineReader) -> Iterator[Line]:
    """The members of an array, or objects that follow one another. `json` finds where each one ends.

    Not ijson, which refuses NaN, knows no lines, and is quadratic in a string's length and in depth.
    """
    array = stream.peek(_HEAD).removeprefix(BOM).lstrip().startswith(b"[")
    window = _Window(stream)
    if array:
        window.skip_gap()
        window.take(1)
    while (mark := window.skip_gap()) and not (array and mark == "]"):
        yield window.offset, window.number, window.take_value()
    if array and not window.take(1):
        raise UserError(f"{window.where}: not JSON (the array is never closed). Was the file cut short?")
    if window.skip_gap():
        raise UserError(
            f"{window.where}: more follows the array's end. "
            'Give one array, or one object on each line, such as {"text": "..."}.'
        )


class _Window:
    """The unread start of a stream. It is held as Latin-1, in which a position is a byte's."""

    def __init__(self, stream: LineReader) -> None:
        self._stream, self._text, self._at = stream, "", 0
        self._decoder = json.JSONDecoder()
        self.offset, self.number = 0, 1

    @property
    def where(self) -> str:
        return self._stream.where(self.number)

    def take(self, size: int) -> bytes:
        data = self._text[self._at : self._at + size].encode("latin-1")
        self._at += len(data)
        self.offset += len(data)
        self.number += line_ends(data)
        return data

    def skip_gap(self) -> str:
        """Gives the character after it, if there is one."""
        while True:
            end = gap.end() if (gap := _GAP.match(self._text, self._at)) else self._at
            if end + _TOKEN < len(self._text) or not self._grow():
                self.take(end - self._at)
                return self._text[self._at : self._at + 1]

    def take_value(self) -> bytes:
        while True:
            try:
                end = self._decoder.raw_decode(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                cut = error.pos + _TOKEN > len(self._text) or error.msg.startswith("Unterminated")
                if cut and self._grow():
                    continue
                self.take(error.pos - self._at)
                fix = "Was the file cut short?" if cut else "Mend it."
                raise UserError(f"{self.where}: not JSON ({error.msg.removesuffix(' at')}). {fix}") from None
            except (ValueError, RecursionError):
                raise UserError(f"{self.where}: not JSON (too large or too deeply nested).") from None
            if end + _TOKEN < len(self._text) or not self._grow():
                self._check_size(end)
                return self.take(end - self._at)

    def _check_size(self, end: int) -> None:
        large = end - self._at > MAX_DOCUMENT
        if large and characters(self._text[self._at : end].encode("latin-1")) > MAX_DOCUMENT:
            raise too_long(self.where)

    def _grow(self) -> bool:
        """To twice its size at least, so that parsing a long value again and again takes linear time."""
        self._check_size(len(self._text) - _TOKEN)
        pieces, wanted = [], len(self._text) - self._at
        while wanted >= 0 and (block := next(self._stream.blocks, None)):
            pieces.append(block.decode("latin-1"))
            wanted -= len(block)
        if pieces:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return bool(pieces)


def _parse(stream: LineReader, data: bytes, number: int) -> tuple[Any, bool]:
    """The value, and whether its strings are known to hold only whole characters."""
    if len(data) < _LARGE:
        try:
            return orjson.loads(data), True
        except orjson.JSONDecodeError:
            pass  # Python writes NaN, and reads it
    try:
        return json.loads(stream.decode(data, number)), False
    except json.JSONDecodeError as error:
        where = stream.where(number + error.doc.rstrip().count("\n", 0, error.pos))
        raise BadRecord(f"{where}: not JSON ({error.msg}). Each record must be one whole object.") from None
    except (ValueError, RecursionError):
        raise BadRecord(f"{stream.where(number)}: not JSON (too large or too deeply nested).") from None


def _loader(stream: LineReader, shape: _Shape | None) -> Callable[[bytes, int], Document]:
    """The usual record takes a short cut, since the fastest tokenizers would otherwise wait for it."""
    general = functools.partial(_load, stream, shape)
    if not shape or shape.guessed or shape.options.target_field is not None:
        return general
    name = shape.options.text_field

    def load(data: bytes, number: int) -> Document:
        try:
            if len(data) < _LARGE and type(text := (value := orjson.loads(data))[name]) is str:
                return Document(text, None, value)
        except (orjson.JSONDecodeError, KeyError, TypeError):
            pass
        return general(data, number)

    return load


def _load(stream: LineReader, shape: _Shape | None, data: bytes, number: int) -> Document:
    value, whole = _parse(stream, data, number)
    if type(value) is not dict or shape is None:
        if value is None:
            return Document("")
        if not (shape and shape.strings and type(value) is str):
            raise BadRecord(f'{stream.where(number)}: expected one object, such as {{"text": "..."}}.')
        value = {"text": value}
    if isinstance(shape.options, Whole):
        return fields.extract(value, shape.options, stream.where(number))
    if shape.guessed and len(value) > 1:
        raise UserError(
            f"{stream.where(number)}: the first record has one field, and this has {fields.listed(value)}; "
            "pick one with --text-field."
        )
    try:
        document = fields.extract(value, shape.options, "")
    except UserError as error:  # after a seek, it takes time to find the line's number
        raise type(error)(f"{stream.where(number)}{error}") from None
    if not whole and (half := _HALF.search(document.text) or _HALF.search(document.target or "")):
        raise BadRecord(f"{stream.where(number)}: {half[0]!a} is half of a character; remove or complete it.")
    return document
