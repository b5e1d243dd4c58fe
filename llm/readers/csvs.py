"""CSV and TSV. Python's `csv` parses the rows, once a sample has shown the separator, header and quoting."""

import collections
import contextlib
import csv
import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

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
)
from llm.readers.text import BoundedBuffer, Line, LineReader, is_blank, with_lf

log = logging.getLogger(__name__)


_SAMPLE_BYTES = 1 << 18
_SAMPLE_ROWS = 60
_MAX_TITLE_ROWS = 20
_SEPARATORS = "\t;,|"  # of two that fit, the first: a comma is also a decimal point
_NO_SEPARATOR = "\ud800"  # for a table of one column: no text holds it
_CLOSING_QUOTE = b'\0"'  # closes a cell that the end of a sample cuts, and is told from the file's quotes
_EXCEL_SEP_LINE = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?[,;\s]*', re.IGNORECASE)
_EMPTY_ROW = re.compile(rb"[,;\s]*")
_INNER_QUOTE = re.compile(rb'[^\t\r\n"]"[^\t\r\n"]')  # a program that quotes would have doubled it
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)
_NAME = re.compile(r"\s*([^\W\d][\w-]{0,29}( \w{1,20})?)?\s*")
_USUAL_NAMES = ("text", "label", "sentence", "sentence1", "question", "premise", "source", "prompt", "tokens")
_TEXT_NAMES = ("body", "comment", "content", "document", "input", "message", "review", "tweet")


class _Dialect(NamedTuple):
    separator: str
    skip_spaces: bool = False
    """Whether spaces after a separator belong to it."""


class _CsvRow(NamedTuple):
    offset: int
    number: int
    data: bytes
    cells: list[str]
    stray_quote: bool = False
    """A quote on this line is not closed at the end of a cell."""


class _Guess(NamedTuple):
    """One way to read the sample's rows that are not empty. The table starts at the row `top`."""

    dialect: _Dialect
    rows: list[_CsvRow]
    top: int = 0

    @property
    def first(self) -> _CsvRow:
        return self.rows[self.top]

    @property
    def column_numbers(self) -> list[str]:
        return [str(index + 1) for index in range(len(self.first.cells))]

    def column(self, index: int) -> list[str]:
        """The cells below the first row, which joined files repeat."""
        below = (row.cells for row in self.rows[self.top + 1 :] if row.cells != self.first.cells)
        return [cells[index] if index < len(cells) else "" for cells in below]

    def as_one_column(self) -> "_Guess":
        rows = [row._replace(cells=[self.dialect.separator.join(row.cells)]) for row in self.rows]
        return _Guess(self.dialect._replace(separator=_NO_SEPARATOR), rows, self.top)


class CsvInput(FileInput):
    def records(self, start: int = 0) -> Iterator[LazyRecord]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT))
        reader = LineReader(self.source, self.options.encoding)
        keep_empty = isinstance(self.options, RecordOptions) and self.options.keep_empty
        lines = reader.lines()
        leading_blanks = []
        while (line := next(lines, None)) and _EMPTY_ROW.fullmatch(line[2]):
            if keep_empty:
                leading_blanks.append(line)
        if line is None:
            return

        sample = _take_sample(itertools.chain([line], lines))
        sep_line = _EXCEL_SEP_LINE.fullmatch(line[2])
        if sep_line:
            guesses = [_read_sample(sample[1:], sep_line[1].decode(), reader)]
        else:
            with contextlib.suppress(BadRecord):  # a wrong --encoding is named before a missing field
                reader.decode(line[2], line[1])
            guesses = [_read_sample(sample, separator, reader) for separator in _SEPARATORS]
        table, has_header = _find_header(guesses, self.options, reader)
        if has_header:
            names = _column_names(table, self.options, reader)
            min_cells = _width(table.first.cells)
            sample = [each for each in sample if each[1] >= table.first.number]
        else:
            names = table.column_numbers
            min_cells = len(names)
            sample = leading_blanks + (sample[1:] if sep_line else sample)
        options = fields.resolve_options(
            dict.fromkeys(names, ""), self.options, reader.where(table.first.number)
        )

        rows = self._rows(itertools.chain(sample, lines), table, has_header, reader)
        header = next(rows).cells if has_header else None
        for row in rows:
            repeats_header = len(names) > 1 and row.cells == header  # as in files joined by `cat`
            if not repeats_header and (keep_empty or not is_blank(row.data)):
                yield LazyRecord(row.offset, functools.partial(_load, reader, row, names, min_cells, options))

    def _rows(
        self, lines: Iterator[Line], table: _Guess, has_header: bool, reader: LineReader
    ) -> Iterator[_CsvRow]:
        separator = table.dialect.separator
        cells = _split(table.first.data, table.dialect)
        if has_header and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):  # id, text
            return _quoted_rows(lines, _Dialect(separator, skip_spaces=True), reader)
        is_tsv = separator == "\t" or (separator == _NO_SEPARATOR and self.source.suffix == ".tsv")
        if is_tsv and not (has_header and table.first.data.startswith(b'"')):
            return _tsv_rows(lines, _Dialect(separator), len(table.first.cells), reader)
        return _quoted_rows(lines, table.dialect, reader)


def _load(
    reader: LineReader, row: _CsvRow, names: list[str], min_cells: int, options: ReadOptions
) -> Document:
    where, cells = reader.where(row.number), row.cells
    if row.stray_quote:
        raise BadRecord(
            f'{where}: a cell starts with a quote and does not end with one. Inside quotes, write " as "".'
        )
    reader.decode(row.data, row.number)  # refuses a bad byte
    if len(cells) != len(names) and (
        _width(cells) > len(names) or (len(cells) < min_cells and _width(cells))
    ):
        raise BadRecord(
            f"{where}: {len(cells)} cell(s), where the table has {len(names)}. "
            "Put quotes around a cell that holds a separator or a line end."
        )
    padded = itertools.chain(cells, itertools.repeat(""))
    return fields.to_document(dict(zip(names, padded, strict=False)), options, where)


def _width(cells: Sequence[str]) -> int:
    """Without the empty cells with which spreadsheets pad rows."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


# From lines to rows.


def _quoted_rows(lines: Iterable[Line], dialect: _Dialect, reader: LineReader) -> Iterator[_CsvRow]:
    """The lines that a stray quote swallowed are rows of their own."""
    lines = iter(lines)
    consumed = BoundedBuffer(reader, "Is a quote on this line never closed?")

    def consume(first: Line) -> Iterator[bytes]:
        for _, _, data in itertools.chain([first], lines):
            consumed.add(data, first[1])
            yield data

    put_back = None
    while first := put_back or next(lines, None):
        offset, number, data = first
        put_back = None
        if b'"' not in data and not dialect.skip_spaces:  # several times as fast
            yield _CsvRow(offset, number, data, _split(data, dialect))
            continue
        cells = _parse_row(consume(first), dialect)
        if cells is not None:
            yield _CsvRow(offset, number, consumed.take(), cells)
            continue
        swallowed = consumed.take().splitlines(keepends=True) or [b""]
        # Only the last can begin a row of several lines: a quote that another opens would end as this did.
        last = swallowed.pop() if len(swallowed) > 1 else None
        for data in swallowed:
            cells = _parse_row([data], dialect)
            yield _CsvRow(offset, number, data, cells or _split(data, dialect), stray_quote=cells is None)
            offset += len(data)
            number += 1
        if last:
            put_back = offset, number, last


def _parse_row(lines: Iterable[bytes], dialect: _Dialect) -> list[str] | None:
    """The cells of the first row, which takes no more lines than it needs. None if a quote is stray."""
    texts = (with_lf(line).decode(errors="surrogateescape") for line in lines)
    spaces = _spaces_after_quote(dialect.separator)
    rows = csv.reader(
        (spaces.sub(r'"\1', text) if '" ' in text else text for text in texts),
        delimiter=dialect.separator,
        skipinitialspace=dialect.skip_spaces,
        strict=True,
    )
    try:
        return next(rows) or [""]
    except csv.Error:
        return None


@functools.cache
def _spaces_after_quote(separator: str) -> re.Pattern[str]:
    """People type spaces after a closing quote, and `csv` refuses them."""
    separator = re.escape(separator)
    return re.compile(rf'"(?<=[^" {separator}]")((?:"")*+) ++(?={separator}|$)')


def _split(line: bytes, dialect: _Dialect) -> list[str]:
    """The line's cells, with quotes as text."""
    return line.rstrip(b"\r\n").decode(errors="surrogateescape").split(dialect.separator)


def _tsv_rows(lines: Iterator[Line], dialect: _Dialect, width: int, reader: LineReader) -> Iterator[_CsvRow]:
    """Some programs quote cells as in CSV, and for others a quote is text. The first quotes show which."""
    for line in lines:
        if b'"' in line[2]:
            sample = _take_sample(itertools.chain([line], lines))
            rest = itertools.chain(sample, lines)
            if _uses_quoting(sample, dialect, width, reader):
                yield from _quoted_rows(rest, dialect, reader)
            else:
                yield from (_CsvRow(*each, _split(each[2], dialect)) for each in rest)
            return
        yield _CsvRow(*line, _split(line[2], dialect))


def _uses_quoting(sample: list[Line], dialect: _Dialect, width: int, reader: LineReader) -> bool:
    """Reads the sample both ways, and counts the evidence."""
    rows = list(_sample_rows(sample, dialect, reader))
    votes_for = sum(len(_split(data, dialect)) != width and not is_blank(data) for *_, data in sample)
    votes_against = 0
    for row in rows:
        if row.stray_quote or row.data.count(b'"') % 2 or _INNER_QUOTE.search(row.data):
            votes_against += 1
        elif not row.data.endswith(_CLOSING_QUOTE):
            votes_against += len(row.cells) != width and not is_blank(row.data)
            votes_for += b'""' in row.data
    if votes_for != votes_against:
        return votes_for > votes_against
    # If each line is a whole row by itself, two quotes that enclose some have met by chance.
    return width == 1 or not any(b"\n" in row.data.rstrip() for row in rows)


# Finding the separator and the header.


def _take_sample(lines: Iterator[Line]) -> list[Line]:
    sample, size = [], 0
    while size < _SAMPLE_BYTES and (line := next(lines, None)):
        sample.append(line)
        size += len(line[2])
    return sample


def _sample_rows(sample: list[Line], dialect: _Dialect, reader: LineReader) -> Iterator[_CsvRow]:
    if sum(len(data) for *_, data in sample) >= _SAMPLE_BYTES:
        sample = [*sample, (0, 0, _CLOSING_QUOTE)]
    return (row for row in _quoted_rows(sample, dialect, reader) if row.number)


def _read_sample(sample: list[Line], separator: str, reader: LineReader) -> _Guess:
    def read(dialect: _Dialect) -> _Guess:
        rows = (row for row in _sample_rows(sample, dialect, reader) if _width(row.cells))
        short = (row._replace(cells=[cell[:1000] for cell in row.cells]) for row in rows)
        return _Guess(dialect, list(itertools.islice(short, _SAMPLE_ROWS)) or [_CsvRow(0, 1, b"", [""])])

    def quotes_after_spaces(guess: _Guess) -> int:
        return sum(cell[:1] == " " and cell.lstrip()[:1] == '"' for row in guess.rows for cell in row.cells)

    guess = read(_Dialect(separator))
    if quotes_after_spaces(guess):  # typed as: 1, "a, b"
        return min(guess, read(_Dialect(separator, skip_spaces=True)), key=quotes_after_spaces)
    return guess


def _most_regular(guesses: list[_Guess]) -> _Guess:
    """The one with the largest share of rows of equal width, from the first row that is so wide."""
    best, best_share = None, 0.0
    for guess in guesses:
        counts = collections.Counter(len(row.cells) for row in guess.rows)
        count, width = max((count, width) for width, count in counts.items())
        share = count / len(guess.rows)
        if width > 1 and share >= 0.5 and share > best_share:
            tops = [top for top, row in enumerate(guess.rows) if len(row.cells) == width]
            top = next((top for top in tops if _width(guess.rows[top].cells) > 1), tops[0])
            best, best_share = guess._replace(top=top), share
    return best or min(guesses, key=lambda guess: len(guess.first.cells)).as_one_column()


def _find_header(guesses: list[_Guess], options: ReadOptions, reader: LineReader) -> tuple[_Guess, bool]:
    """The table, and whether its first row is a header.

    The header is the row that names a column that is asked for. Failing that, the first full row is one if
    it is unlike the rows below, and is data if it is like them. Where neither shows, the user is asked.
    """
    table = _most_regular(guesses)
    cells, numbers = table.first.cells, table.column_numbers
    where = reader.where(table.first.number)
    numbered_by_pandas = len(cells) > 1 and cells in (["0", *numbers[:-1]], ["", "0", *numbers[:-2]])

    if isinstance(options, RecordOptions):
        if options.header is False:
            return table, False
        names = [name for name in (*options.expected, *_USUAL_NAMES) if name not in numbers]
        if named := _header_with_name(guesses, names, options):
            return named, True
        if numbered_by_pandas or options.header or _looks_like_header(table, where):
            return table, True
        if any(name in numbers for name in options.expected) or not _starts_with_names(table):
            return table, False
    else:
        name = options.text_field or "text"
        if name in numbers:
            return table, numbered_by_pandas
        if named := _header_with_name(guesses, [name], options):
            return named, True
        if numbered_by_pandas:
            return table, True
        if options.text_field or _width(cells) > 1 or not _NAME.fullmatch(cells[0]):
            raise UserError(
                f"{where}: no field '{name}' among {fields.listed(cells)}; pick one with --text-field. "
                "If the file has no header, give a column's number, as in --text-field 1."
            )
        if _looks_like_header(table, where):
            return table, True
    raise UserError(
        f"{where}: {fields.listed(cells)} may be the header or the first record. If it is the header, name "
        "the text's column with --text-field, or call it 'text'. If the file has no header, add one, or give "
        "the column's number, as in --text-field 1."
    )


def _header_with_name(guesses: list[_Guess], names: list[str], options: ReadOptions) -> _Guess | None:
    """Of the first rows that hold one of the names and may be a header, the one that most rows fit."""
    ranked = []
    for name, guess in itertools.product(names, guesses):
        for top, row in enumerate(guess.rows[: _MAX_TITLE_ROWS + 1]):
            table, cells = guess._replace(top=top), row.cells
            if not _may_be_header(table, name, guesses, options):
                continue
            if len(cells) == 1:  # it fits any rows, so a table that fits most is likelier
                ranked.append(((0.5, 1, -row.number), table.as_one_column()))
            else:
                below = [other.cells for other in table.rows[top + 1 :]]
                fitting = sum(_width(other) <= len(cells) and _width(cells) <= len(other) for other in below)
                ranked.append(((fitting / max(1, len(below)), _count_filled(cells), -row.number), table))
    return max(ranked, key=lambda each: each[0])[1] if ranked else None


def _may_be_header(table: _Guess, name: str, guesses: list[_Guess], options: ReadOptions) -> bool:
    """Whether the first row holds the name, and not as data: a label or a list of words may spell it too."""
    cells = table.first.cells
    spelled = [cell.strip().lower() for cell in cells]
    if name.strip().lower() not in spelled:
        return False
    index = spelled.index(name.strip().lower())
    column = table.column(index)
    readings = [table] if len(cells) > 1 else guesses
    above = [row.cells for guess in readings for row in guess.rows if row.number < table.first.number]
    if any(_count_filled(row) >= max(2, _count_filled(cells)) for row in above):
        return False  # a title is shorter than the header
    if _recurs(cells[index], column) and not all(map(_NAME.fullmatch, cells)):
        return False
    if isinstance(options, RecordOptions) and any(map(_NUMBER.fullmatch, cells)):
        return False
    among_words = len(cells) == 1 and table.top and column and all(map(_NAME.fullmatch, column))
    return bool(options.text_field) or not among_words


def _looks_like_header(table: _Guess, where: str) -> bool:
    """Whether the first row has a usual name, or stands above a column of numbers or of a few labels."""
    cells = table.first.cells
    are_names = _starts_with_names(table)
    if are_names and any(cell.strip().lower() in (*_USUAL_NAMES, *_TEXT_NAMES) for cell in cells):
        return True
    for index, cell in enumerate(cells):
        column = table.column(index)
        is_numeric = column and all(map(_NUMBER.fullmatch, column))
        heads_numbers = is_numeric and cell.strip() and not _NUMBER.fullmatch(cell)
        heads_labels = are_names and index > 0 and 1 < len(set(column)) <= len(column) / 4
        if heads_numbers or heads_labels:
            log.warning(f"{where} is taken for the header: {fields.listed(cells)}.")
            return True
    return False


def _starts_with_names(table: _Guess) -> bool:
    cells = enumerate(table.first.cells)
    return all(_NAME.fullmatch(cell) and not _recurs(cell, table.column(index)) for index, cell in cells)


def _recurs(cell: str, column: list[str]) -> bool:
    return bool(cell.strip()) and cell in column


def _count_filled(cells: Sequence[str]) -> int:
    """The first always counts: pandas gives its index no name."""
    return 1 + sum(bool(cell.strip()) for cell in cells[1:])


def _column_names(table: _Guess, options: ReadOptions, reader: LineReader) -> list[str]:
    """Those in the header, each made distinct."""
    header, where = table.first, reader.where(table.first.number)
    try:
        reader.decode(header.data, header.number)
    except BadRecord as error:
        raise UserError(str(error)) from None
    if table.top:
        log.warning(f"{where} is the header; left out {table.top} row(s) above it.")
    cells = [cell.strip() for cell in header.cells]
    if not isinstance(options, RecordOptions):
        if _width(cells) == 1 and not options.text_field and "text" not in cells:
            cells = cells[:1]  # a record's only field needs no --text-field
        for name in filter(None, (options.text_field or "text", options.target_field)):
            alike = [cell for cell in cells if cell.lower() == name.lower()]
            if len(alike) > 1 and alike.count(name) != 1:
                raise UserError(f"{where}: two columns are called '{name}'. Rename one.")
    seen: collections.Counter[str] = collections.Counter()
    names = []
    for cell in cells:
        seen[cell] += 1
        names.append(f"{cell} ({seen[cell]})" if seen[cell] > 1 else cell)
    return names
