"""Users' files as whole records, for those who need more of them than one text."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llm.errors import UserError
from llm.readers import conll as columns
from llm.readers.base import Input, Whole
from llm.readers.csvs import Csv
from llm.readers.inputs import open_inputs
from llm.readers.lines import BLOCK, Stream, is_blank
from llm.readers.text import Text

_DEPTH = 4  # of the nested fields whose bytes are decoded
_SENTENCES_IN_CELLS = re.compile(rb'(^|\t)"?(tokens|words|text|sentence)"?\s*(\t|$)', re.IGNORECASE)


class Entry(NamedTuple):
    fields: Mapping[str, Any]
    where: str
    """The file and the line, for messages."""
    named: bool = True
    """If not, the format has no names, and the fields have ours."""
    file: str = ""


def read_records(
    names: Sequence[str],
    encoding: str = "utf-8",
    *,
    header: bool | None = None,
    expected: Sequence[str] = (),
    targets: Sequence[str] = (),
    conll: bool | None = False,
    training: bool = False,
    keep_empty: bool = False,
) -> Iterator[Entry]:
    """In order. Blank rows, and blank lines of plain text, are left out unless `keep_empty`.

    A table without a `header` has the fields 1, 2 and so on; `expected` names help to guess if it has one.
    SQuAD's JSON gives a record for each question. A line of plain text is a `text`, or with aligned `targets`
    a `source` and a `target`. With `conll`, plain text and TSV give each sentence's `tokens` and `tags`; if
    that is None, they do where they look so.
    """
    options = Whole(
        split="line", encoding=encoding, header=header, expected=tuple(expected), keep_empty=keep_empty
    )
    for each in open_inputs(names, options, targets=targets, training=training):
        if isinstance(each, Text) or (isinstance(each, Csv) and conll is not False and _is_conll(each)):
            entries = _plain(Stream(each.source, encoding), conll, keep_empty)
        else:
            entries = _fielded(each, not targets, keep_empty)
        yield from (entry._replace(file=each.name) for entry in entries)


def _is_conll(table: Csv) -> bool:
    if table.source.suffix != ".tsv":
        return False
    stream = Stream(table.source, table.options.encoding, ahead=BLOCK)
    first = next((line for *_, line in stream.lines() if not is_blank(line)), b"")
    return not _SENTENCES_IN_CELLS.search(first)


def _plain(stream: Stream, conll: bool | None, keep_empty: bool) -> Iterator[Entry]:
    if conll or (conll is None and columns.has_columns(stream)):
        yield from (Entry(fields, where, False) for fields, where in columns.sentences(stream))
        return
    for _, number, line in stream.lines():
        if not is_blank(line):
            yield Entry({"text": stream.decode(line, number).rstrip("\r\n")}, stream.where(number), False)
        elif keep_empty:
            yield Entry({"text": ""}, stream.where(number), False)


def _fielded(file: Input, named: bool, keep_empty: bool) -> Iterator[Entry]:
    for record in file.records():
        document = record.load()
        fields = {name: _plain_value(value) for name, value in document.fields.items()}
        if fields.keys() <= {"data", "version"} and _are_objects(fields.get("data")):
            for number, inner in enumerate(fields["data"], 1):
                yield from _questions(inner, f"{file.name}, entry {number}")
        elif keep_empty or any(not isinstance(value, str) or value.strip() for value in fields.values()):
            yield from _questions(fields, document.where) if named else [Entry(fields, document.where, False)]


def _plain_value(value: Any, depth: int = _DEPTH) -> Any:
    """TFDS and Parquet hold text as bytes. Those that are no UTF-8, such as an image's, stay as they are."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeError):
            return value.decode()
    elif depth and isinstance(value, Mapping):
        return {name: _plain_value(each, depth - 1) for name, each in value.items()}
    elif depth and isinstance(value, list):
        return [_plain_value(each, depth - 1) for each in value]
    return value


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _questions(article: dict[str, Any], where: str) -> Iterator[Entry]:
    """Those of one of SQuAD's articles, in the flat form that Hugging Face has. Any other record as it is."""
    paragraphs = article.get("paragraphs")
    if not (paragraphs and _are_objects(paragraphs) and "qas" in paragraphs[0]):
        yield Entry(article, where)
        return
    for number, paragraph in enumerate(paragraphs, 1):
        if not _are_objects(questions := paragraph.get("qas")):
            raise UserError(f"{where}, paragraph {number}: as in SQuAD, 'qas' must be a list of objects.")
        for place, question in enumerate(questions, 1):
            here = f"{where}, paragraph {number}, question {place}"
            fields = {
                "id": question.get("id"),
                "title": article.get("title"),
                "context": paragraph.get("context"),
                "question": question.get("question"),
            }
            if (
                answers := [] if question.get("is_impossible") is True else question.get("answers")
            ) is not None:
                if not _are_objects(answers):
                    raise UserError(f"{here}: as in SQuAD, 'answers' must be a list of objects.")
                fields["answers"] = {
                    key: [each.get(key) for each in answers] for key in ("text", "answer_start")
                }
            yield Entry(fields, here)
