"""CSV and TSV. Python's `csv` parses the rows, once the separator, the header and the quoting are found."""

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
from llm.readers.base import MAX_DOCUMENT, BadRecord, Document, File, Options, Record, Whole
from llm.readers.text import Gathered, Line, LineReader, is_blank, with_lf

log = logging.getLogger(__name__)


_SEPARATORS = "\t;,|"  # of two that fit, the first: a comma is also a decimal point
_ONE_COLUMN = "\ud800"  # as a separator: no text holds it
_CLOSING = b'\0"'  # closes a cell that the end of a sample cuts, and is told from the file's quotes
_STATED = re.compile(rb'"?sep=([^"\r\n\x80-\xff])"?[,;\s]*', re.IGNORECASE)  # Excel's first line
_EMPTY = re.compile(rb"[,;\s]*")
_INNER_QUOTE = re.compile(rb'[^\t\r\n"]"[^\t\r\n"]')  # a program that quotes would have doubled it
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)
_NAME = re.compile(r"\s*([^\W\d][\w-]{0,29}( \w{1,20})?)?\s*")
_USUAL_NAMES = ("text", "label", "sentence", "sentence1", "question", "premise", "source", "prompt", "tokens")
_TEXT_NAMES = ("body", "comment", "content", "document", "input", "message", "review", "tweet")
_SAMPLE_BYTES, _SAMPLE_ROWS, _TITLE_ROWS = 1 << 18, 60, 20


class _Dialect(NamedTuple):
    separator: str
    spaced: bool = False
    """Whether spaces after a separator belong to it."""


class _Row(NamedTuple):
    offset: int
    number: int
    data: bytes
    cells: list[str]
    whole: bool = True
    """If not, a quote on this line is not closed at the end of a cell."""


class _Table(NamedTuple):
    """A way to read the first rows that are not empty. The one at `top` is the table's first."""

    dialect: _Dialect
    rows: list[_Row]
    top: int = 0

    @property
    def first(self) -> _Row:
        return self.rows[self.top]

    def column(self, index: int) -> list[str]:
        """The cells below the first row, which joined files repeat."""
        below = (row.cells for row in self.rows[self.top + 1 :] if row.cells != self.first.cells)
        return [cells[index] if index < len(cells) else "" for cells in below]


class Csv(File):
    def records(self, start: int = 0) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT))
        stream = LineReader(self.source, self.options.encoding)
        keep_empty = isinstance(self.options, Whole) and self.options.keep_empty
        lines, blanks = stream.lines(), []
        while (line := next(lines, None)) and _EMPTY.fullmatch(line[2]):
            if keep_empty:
                blanks.append(line)
        if line is None:
            return
        head = _some(itertools.chain([line], lines))
        table, headed = _find_header(_tables(head, stream), self.options, stream)
        first = table.first
        if headed:
            names, width = _names(table, self.options, stream), _width(first.cells)
            head = [each for each in head if each[1] >= first.number]
        else:
            names, width = [str(index + 1) for index in range(len(first.cells))], len(first.cells)
            head = blanks + (head[1:] if _STATED.fullmatch(line[2]) else head)
        options = fields.settle(dict.fromkeys(names, ""), self.options, stream.where(first.number))

        rows = self._read(itertools.chain(head, lines), table, headed, stream)
        header = next(rows).cells if headed else None
        for row in rows:
            repeated = len(names) > 1 and row.cells == header  # as in files joined by `cat`
            if not repeated and (keep_empty or not is_blank(row.data)):
                yield Record(row.offset, functools.partial(_load, stream, row, names, width, options))

    def _read(self, lines: Iterator[Line], table: _Table, headed: bool, stream: LineReader) -> Iterator[_Row]:
        separator, cells = table.dialect.separator, _split(table.first.data, table.dialect)
        if headed and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):  # as in: id, text
            return _rows(lines, _Dialect(separator, spaced=True), stream)
        tabs = separator == "\t" or (separator == _ONE_COLUMN and self.source.suffix == ".tsv")
        if tabs and not (headed and table.first.data.startswith(b'"')):
            return _tab_rows(lines, _Dialect(separator), len(table.first.cells), stream)
        return _rows(lines, table.dialect, stream)


def _load(stream: LineReader, row: _Row, names: list[str], width: int, options: Options) -> Document:
    where, cells = stream.where(row.number), row.cells
    if not row.whole:
        raise BadRecord(
            f'{where}: a cell starts with a quote and does not end with one. Inside quotes, write " as "".'
        )
    stream.decode(row.data, row.number)  # refuses a bad byte
    if len(cells) != len(names) and (_width(cells) > len(names) or (len(cells) < width and _width(cells))):
        raise BadRecord(
            f"{where}: {len(cells)} cell(s), where the table has {len(names)}. "
            "Put quotes around a cell that holds a separator or a line end."
        )
    padded = itertools.chain(cells, itertools.repeat(""))
    return fields.extract(dict(zip(names, padded, strict=False)), options, where)


def _parse(lines: Iterable[bytes], dialect: _Dialect) -> list[str] | None:
    """The cells of the first row, which takes no more lines than it needs. None if a quote is stray."""
    texts = (with_lf(line).decode(errors="surrogateescape") for line in lines)
    padding = _padding(dialect.separator)
    reader = csv.reader(
        (padding.sub(r'"\1', text) if '" ' in text else text for text in texts),
        delimiter=dialect.separator,
        skipinitialspace=dialect.spaced,
        strict=True,
    )
    try:
        return next(reader) or [""]
    except csv.Error:
        return None


@functools.cache
def _padding(separator: str) -> re.Pattern[str]:
    """Spaces after a closing quote, which people type and `csv` refuses."""
    separator = re.escape(separator)
    return re.compile(rf'"(?<=[^" {separator}]")((?:"")*+) ++(?={separator}|$)')


def _rows(lines: Iterable[Line], dialect: _Dialect, stream: LineReader) -> Iterator[_Row]:
    """The lines that a stray quote swallowed are rows of their own."""
    lines, taken = iter(lines), Gathered(stream, "Is a quote on this line never closed?")

    def take(first: Line) -> Iterator[bytes]:
        for _, _, data in itertools.chain([first], lines):
            taken.add(data, first[1])
            yield data

    again = None
    while first := again or next(lines, None):
        (offset, number, data), again = first, None
        if b'"' not in data and not dialect.spaced:  # several times as fast
            yield _Row(offset, number, data, _split(data, dialect))
            continue
        cells = _parse(take(first), dialect)
        if cells is not None:
            yield _Row(offset, number, taken.take(), cells)
            continue
        swallowed = taken.take().splitlines(keepends=True) or [b""]
        # Only the last can begin a row of several lines: a quote that another opens would end as this did.
        last = swallowed.pop() if len(swallowed) > 1 else None
        for data in swallowed:
            cells = _parse([data], dialect)
            yield _Row(offset, number, data, cells or _split(data, dialect), cells is not None)
            offset, number = offset + len(data), number + 1
        again = (offset, number, last) if last else None


def _split(line: bytes, dialect: _Dialect) -> list[str]:
    """With quotes as text."""
    return line.rstrip(b"\r\n").decode(errors="surrogateescape").split(dialect.separator)


def _tab_rows(lines: Iterator[Line], dialect: _Dialect, width: int, stream: LineReader) -> Iterator[_Row]:
    """Some programs quote cells as in CSV, and for others a quote is text. The first quotes show which."""
    for line in lines:
        if b'"' in line[2]:
            ahead = _some(itertools.chain([line], lines))
            rest = itertools.chain(ahead, lines)
            if _is_quoted(ahead, dialect, width, stream):
                yield from _rows(rest, dialect, stream)
            else:
                yield from (_Row(*each, _split(each[2], dialect)) for each in rest)
            return
        yield _Row(*line, _split(line[2], dialect))


def _is_quoted(lines: list[Line], dialect: _Dialect, width: int, stream: LineReader) -> bool:
    rows = list(_first_rows(lines, dialect, stream))
    towards = sum(len(_split(data, dialect)) != width and not is_blank(data) for *_, data in lines)
    against = 0
    for row in rows:
        if not row.whole or row.data.count(b'"') % 2 or _INNER_QUOTE.search(row.data):
            against += 1
        elif not row.data.endswith(_CLOSING):
            against += len(row.cells) != width and not is_blank(row.data)
            towards += b'""' in row.data
    # If each line is a whole row by itself, two quotes that enclose some have met by chance.
    joins = width > 1 and any(b"\n" in row.data.rstrip() for row in rows)
    return towards > against or (towards == against and not joins)


def _some(lines: Iterator[Line]) -> list[Line]:
    """A sample."""
    some, size = [], 0
    while size < _SAMPLE_BYTES and (line := next(lines, None)):
        some.append(line)
        size += len(line[2])
    return some


def _first_rows(lines: list[Line], dialect: _Dialect, stream: LineReader) -> Iterator[_Row]:
    if sum(len(data) for *_, data in lines) >= _SAMPLE_BYTES:
        lines = [*lines, (0, 0, _CLOSING)]
    return (row for row in _rows(lines, dialect, stream) if row.number)


def _tables(head: list[Line], stream: LineReader) -> list[_Table]:
    """The sample as each separator reads it."""
    if stated := _STATED.fullmatch(head[0][2]):
        return [_table(head[1:], stated[1].decode(), stream)]
    with contextlib.suppress(BadRecord):  # a wrong --encoding is named before a missing field
        stream.decode(head[0][2], head[0][1])
    return [_table(head, separator, stream) for separator in _SEPARATORS]


def _table(head: list[Line], separator: str, stream: LineReader) -> _Table:
    def read(dialect: _Dialect) -> _Table:
        rows = (row for row in _first_rows(head, dialect, stream) if _width(row.cells))
        short = (row._replace(cells=[cell[:1000] for cell in row.cells]) for row in rows)
        return _Table(dialect, list(itertools.islice(short, _SAMPLE_ROWS)) or [_Row(0, 1, b"", [""])])

    def late_quotes(table: _Table) -> int:
        return sum(cell[:1] == " " and cell.lstrip()[:1] == '"' for row in table.rows for cell in row.cells)

    table = read(_Dialect(separator))
    if late_quotes(table):  # typed as: 1, "a, b"
        return min(table, read(_Dialect(separator, spaced=True)), key=late_quotes)
    return table


def _find_header(tables: list[_Table], options: Options, stream: LineReader) -> tuple[_Table, bool]:
    """The table, and whether its first row is a header.

    The header is the row that names a column that is asked for. Failing that, the first full row is one if
    it is unlike the rows below, and is data if it is like them. Where neither shows, the user is asked.
    """
    table = _likeliest(tables)
    cells, where = table.first.cells, stream.where(table.first.number)
    numbers = [str(index + 1) for index in range(len(cells))]
    by_pandas = len(cells) > 1 and cells in (["0", *numbers[:-1]], ["", "0", *numbers[:-2]])
    whole = options if isinstance(options, Whole) else None
    asked = [*whole.expected, *_USUAL_NAMES] if whole else [options.text_field or "text"]
    by_number = any(name in numbers for name in asked)
    if (whole and whole.header is False) or (not whole and by_number and not by_pandas):
        return table, False
    if named := [each for name in asked if name not in numbers for each in _naming(tables, name, options)]:
        return max(named, key=lambda each: each[0])[1], True
    if by_pandas or (whole and whole.header):
        return table, True
    if not whole and (options.text_field or _width(cells) > 1 or not _NAME.fullmatch(cells[0])):
        raise UserError(
            f"{where}: no field '{asked[0]}' among {fields.listed(cells)}; pick one with --text-field. "
            "If the file has no header, give a column's number, as in --text-field 1."
        )

    columns = [table.column(index) for index in range(len(cells))]
    like_names = all(map(_NAME.fullmatch, cells)) and not any(map(_recurs, cells, columns))
    if like_names and any(cell.strip().lower() in (*_USUAL_NAMES, *_TEXT_NAMES) for cell in cells):
        return table, True
    if any(map(_heads_numbers, cells, columns)) or (like_names and any(map(_are_labels, columns[1:]))):
        log.warning(f"{where} is taken for the header: {fields.listed(cells)}.")
        return table, True
    if whole and (by_number or not like_names):
        return table, False
    raise UserError(
        f"{where}: {fields.listed(cells)} may be the header or the first record. If it is the header, name "
        "the text's column with --text-field, or call it 'text'. If the file has no header, add one, or give "
        "the column's number, as in --text-field 1."
    )


def _likeliest(tables: list[_Table]) -> _Table:
    """The one with the most rows of equal width, from the first row that is so wide."""
    fitting = []
    for table in tables:
        widths = collections.Counter(len(row.cells) for row in table.rows)
        width = max(widths, key=lambda width: (widths[width], width))
        if width > 1 and 2 * widths[width] >= len(table.rows):
            tops = [top for top, row in enumerate(table.rows) if len(row.cells) == width]
            top = next((top for top in tops if _width(table.rows[top].cells) > 1), tops[0])
            fitting.append((widths[width] / len(table.rows), table._replace(top=top)))
    if fitting:
        return max(fitting, key=lambda each: each[0])[1]
    return _one_column(min(tables, key=lambda table: len(table.first.cells)))


def _one_column(table: _Table) -> _Table:
    rows = [row._replace(cells=[table.dialect.separator.join(row.cells)]) for row in table.rows]
    return _Table(table.dialect._replace(separator=_ONE_COLUMN), rows, table.top)


def _naming(tables: list[_Table], name: str, options: Options) -> Iterator[tuple[tuple[float, ...], _Table]]:
    """Tables whose first row has this name and may be their header, each after its rank."""
    for each in tables:
        for top, row in enumerate(each.rows[: _TITLE_ROWS + 1]):
            table, cells = each._replace(top=top), row.cells
            spelled = [cell.strip().lower() for cell in cells]
            if name.strip().lower() not in spelled:
                continue
            # Data may spell a name too, as a label or in a list of words. A title is shorter than the header.
            index = spelled.index(name.strip().lower())
            column = table.column(index)
            words = column and all(map(_NAME.fullmatch, column))
            views = [table] if len(cells) > 1 else tables
            above = [other.cells for view in views for other in view.rows if other.number < row.number]
            if (
                max(map(_filled, above), default=0) >= max(2, _filled(cells))
                or (_recurs(cells[index], column) and not all(map(_NAME.fullmatch, cells)))
                or (isinstance(options, Whole) and any(map(_NUMBER.fullmatch, cells)))
                or (len(cells) == 1 and top and not options.text_field and words)
            ):
                continue
            if len(cells) == 1:  # it fits any rows, so a table that fits most is likelier
                yield (0.5, 1, -row.number), _one_column(table)
            else:
                below = [other.cells for other in table.rows[top + 1 :]]
                fits = sum(_width(other) <= len(cells) and _width(cells) <= len(other) for other in below)
                yield (fits / max(1, len(below)), _filled(cells), -row.number), table


def _names(table: _Table, options: Options, stream: LineReader) -> list[str]:
    """Those in the header, each made distinct."""
    header, where = table.first, stream.where(table.first.number)
    try:
        stream.decode(header.data, header.number)
    except BadRecord as error:
        raise UserError(str(error)) from None
    if table.top:
        log.warning(f"{where} is the header; left out {table.top} row(s) above it.")
    cells = [cell.strip() for cell in header.cells]
    if _width(cells) == 1 and not (options.text_field or isinstance(options, Whole) or "text" in cells):
        cells = cells[:1]  # a record's only field needs no --text-field
    for name in () if isinstance(options, Whole) else (options.text_field or "text", options.target_field):
        alike = [cell for cell in cells if name and cell.lower() == name.lower()]
        if len(alike) > 1 and alike.count(name or "") != 1:
            raise UserError(f"{where}: two columns are called '{name}'. Rename one.")
    seen: collections.Counter[str] = collections.Counter()
    names = []
    for cell in cells:
        seen[cell] += 1
        names.append(f"{cell} ({seen[cell]})" if seen[cell] > 1 else cell)
    return names


def _recurs(cell: str, column: list[str]) -> bool:
    return bool(cell.strip()) and cell in column


def _heads_numbers(cell: str, column: list[str]) -> bool:
    numbers = bool(column) and all(map(_NUMBER.fullmatch, column))
    return numbers and bool(cell.strip()) and not _NUMBER.fullmatch(cell)


def _are_labels(column: list[str]) -> bool:
    return 1 < len(set(column)) <= len(column) / 4


def _width(cells: Sequence[str]) -> int:
    """Spreadsheets pad rows with empty cells."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def _filled(cells: Sequence[str]) -> int:
    """The first always counts: pandas gives its index no name."""
    return 1 + sum(bool(cell.strip()) for cell in cells[1:])
