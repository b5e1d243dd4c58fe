"""JSON Lines, a JSON array of records, and pretty-printed objects one after another."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson

from llm.errors import UserError
from llm.readers import fields
from llm.readers.base import (
    MAX_DOCUMENT,
    BadRecord,
    Document,
    FileInput,
    LazyRecord,
    ReadOptions,
    RecordOptions,
    too_long,
)
from llm.readers.text import BOM, Line, LineReader, count_characters, count_line_ends, is_blank, is_utf8

_HEAD = 1 << 16  # bytes that show a file's layout
_ORJSON_LIMIT = 1 << 24  # orjson reserves a dozen times its input, and keeps the memory
_SURROGATE = re.compile("[\ud800-\udfff]")
_GAP = re.compile(r"(?:[ \t\r\n,]++|\xef\xbb\xbf)*+")  # between values: white space, commas and BOMs
_LOOKAHEAD = 16  # no number's ending, literal or escape is longer


class _Schema(NamedTuple):
    """What a file's first record says of the rest."""

    options: ReadOptions
    bare_strings: bool
    guessed_field: bool
    """The text's field was taken because there was no other."""


class JsonInput(FileInput):
    @functools.cached_property
    def seeks(self) -> bool:
        return self.source.seeks and is_utf8(self.options.encoding) and _is_json_lines(self._open_head())

    def records(self, start: int = 0) -> Iterator[LazyRecord]:
        reader = LineReader(self.source, self.options.encoding, start)
        schema = self._schema_at_start if start else None
        load = _loader(reader, schema)
        for offset, number, data in reader.lines() if start or _is_json_lines(reader) else _values(reader):
            if data[:1] == b"{" or not is_blank(data):
                if not (schema or start):
                    schema = self._schema(reader, data, number)
                    load = _loader(reader, schema)
                yield LazyRecord(offset, functools.partial(load, data, number))

    def _open_head(self) -> LineReader:
        return LineReader(self.source, self.options.encoding, ahead=_HEAD)

    @functools.cached_property
    def _schema_at_start(self) -> _Schema | None:
        reader = self._open_head()
        schemas = (self._schema(reader, data, number) for _, number, data in reader.lines())
        return next(filter(None, schemas), None)

    def _schema(self, reader: LineReader, data: bytes, number: int) -> _Schema | None:
        """None if this is no good record, and so says nothing of the others."""
        try:
            value, _ = _parse(reader, data, number)
        except BadRecord:
            return None
        if not isinstance(value, dict | str):
            return None
        first = value if isinstance(value, dict) else {"text": value}
        options = fields.resolve_options(first, self.options, reader.where(number))
        guessed = options.text_field != self.options.text_field and fields.find_key(first, "text") is None
        return _Schema(options, isinstance(value, str), guessed)


def _is_json_lines(reader: LineReader) -> bool:
    head = reader.peek(_HEAD).removeprefix(BOM).lstrip()
    if head.startswith(b"["):
        return False
    lines = [line.rstrip() for line in head.splitlines() if line.strip()]
    if len(lines) < 2 or not head.startswith(b"{"):
        return True
    # A first line that is merely broken is followed by one that starts a record.
    return lines[0].endswith(b"}") or (lines[1].startswith(b'{"') and not lines[0].endswith(b"["))


def _loader(reader: LineReader, schema: _Schema | None) -> Callable[[bytes, int], Document]:
    """`_load`, with a fast path for the usual record, or the fastest tokenizers would wait for it."""
    slow_path = functools.partial(_load, reader, schema)
    if not schema or schema.guessed_field or schema.options.target_field is not None:
        return slow_path
    name = schema.options.text_field

    def load(data: bytes, number: int) -> Document:
        try:
            if len(data) < _ORJSON_LIMIT:
                record = orjson.loads(data)
                text = record[name]
                if type(text) is str:
                    return Document(text, None, record)
        except (orjson.JSONDecodeError, KeyError, TypeError):
            pass
        return slow_path(data, number)

    return load


def _load(reader: LineReader, schema: _Schema | None, data: bytes, number: int) -> Document:
    value, may_have_surrogates = _parse(reader, data, number)
    if value is None:
        return Document("")
    if schema and schema.bare_strings and type(value) is str:
        value = {"text": value}
    if schema is None or type(value) is not dict:
        raise BadRecord(f'{reader.where(number)}: expected one object, such as {{"text": "..."}}.')
    if isinstance(schema.options, RecordOptions):
        return fields.to_document(value, schema.options, reader.where(number))
    if schema.guessed_field and len(value) > 1:
        raise UserError(
            f"{reader.where(number)}: the first record has one field, and this has {fields.listed(value)}; "
            "pick one with --text-field."
        )
    try:
        document = fields.to_document(value, schema.options, "")
    except UserError as error:  # only now, since after a seek it takes time to find the line's number
        raise type(error)(f"{reader.where(number)}{error}") from None
    if may_have_surrogates:
        half = _SURROGATE.search(document.text) or _SURROGATE.search(document.target or "")
        if half:
            where = reader.where(number)
            raise BadRecord(f"{where}: {half[0]!a} is half of a character; remove or complete it.")
    return document


def _parse(reader: LineReader, data: bytes, number: int) -> tuple[Any, bool]:
    """The value, and whether its strings may hold lone surrogates, which only orjson refuses."""
    if len(data) < _ORJSON_LIMIT:
        try:
            return orjson.loads(data), False
        except orjson.JSONDecodeError:
            pass  # Python writes NaN, and reads it
    try:
        return json.loads(reader.decode(data, number)), True
    except json.JSONDecodeError as error:
        where = reader.where(number + error.doc.rstrip().count("\n", 0, error.pos))
        raise BadRecord(f"{where}: not JSON ({error.msg}). Each record must be one whole object.") from None
    except (ValueError, RecursionError):
        raise BadRecord(f"{reader.where(number)}: not JSON (too large or too deeply nested).") from None


def _values(reader: LineReader) -> Iterator[Line]:
    """The members of an array, or objects that follow one another."""
    is_array = reader.peek(_HEAD).removeprefix(BOM).lstrip().startswith(b"[")
    scanner = _Scanner(reader)
    if is_array:
        scanner.skip_gap()
        scanner.take(1)
    end_marks = ("", "]") if is_array else ("",)
    while scanner.skip_gap() not in end_marks:
        yield scanner.offset, scanner.number, scanner.take_value()
    if is_array and not scanner.take(1):
        raise UserError(f"{scanner.where}: not JSON (the array is never closed). Was the file cut short?")
    if scanner.skip_gap():
        raise UserError(
            f"{scanner.where}: more follows the array's end. "
            'Give one array, or one object on each line, such as {"text": "..."}.'
        )


class _Scanner:
    """A streaming JSON scanner: `json` finds where each value ends, in a window of the file.

    The window is held as Latin-1, in which an index is a byte's. Not ijson, which refuses NaN, knows no
    lines, and is quadratic in a string's length and in depth.
    """

    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._decoder = json.JSONDecoder()
        self._window, self._index = "", 0
        self.offset, self.number = 0, 1

    @property
    def where(self) -> str:
        return self._reader.where(self.number)

    def take(self, size: int) -> bytes:
        data = self._window[self._index : self._index + size].encode("latin-1")
        self._index += len(data)
        self.offset += len(data)
        self.number += count_line_ends(data)
        return data

    def skip_gap(self) -> str:
        """Returns the next character, or nothing at the file's end."""
        while True:
            gap = _GAP.match(self._window, self._index)
            end = gap.end() if gap else self._index
            if end + _LOOKAHEAD < len(self._window) or not self._grow():
                self.take(end - self._index)
                return self._window[self._index : self._index + 1]

    def take_value(self) -> bytes:
        while True:
            try:
                _, end = self._decoder.raw_decode(self._window, self._index)
            except json.JSONDecodeError as error:
                is_cut = error.pos + _LOOKAHEAD > len(self._window) or error.msg.startswith("Unterminated")
                if is_cut and self._grow():
                    continue
                self.take(error.pos - self._index)
                fix = "Was the file cut short?" if is_cut else "Mend it."
                raise UserError(f"{self.where}: not JSON ({error.msg.removesuffix(' at')}). {fix}") from None
            except (ValueError, RecursionError):
                raise UserError(f"{self.where}: not JSON (too large or too deeply nested).") from None
            if end + _LOOKAHEAD < len(self._window) or not self._grow():
                self._check_size(end)
                return self.take(end - self._index)

    def _check_size(self, end: int) -> None:
        is_large = end - self._index > MAX_DOCUMENT
        if is_large and count_characters(self._window[self._index : end].encode("latin-1")) > MAX_DOCUMENT:
            raise too_long(self.where)

    def _grow(self) -> bool:
        """To twice its size at least, so that parsing a long value again and again takes linear time."""
        self._check_size(len(self._window) - _LOOKAHEAD)
        pieces = []
        wanted = len(self._window) - self._index
        while wanted >= 0 and (block := next(self._reader.blocks, None)):
            pieces.append(block.decode("latin-1"))
            wanted -= len(block)
        if pieces:
            self._window = "".join([self._window[self._index :], *pieces])
            self._index = 0
        return bool(pieces)
