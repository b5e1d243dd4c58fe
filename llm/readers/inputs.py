"""The readers' entry points: `open_inputs` for documents, and `read_records` for whole records."""

import collections
import contextlib
import itertools
import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from llm.errors import UserError
from llm.readers import selection, tfds
from llm.readers.base import FileInput, Input, ReadOptions, ReadStats, RecordOptions
from llm.readers.csvs import CsvInput
from llm.readers.formats import RECORDS, TOKENS
from llm.readers.jsons import JsonInput
from llm.readers.parquet import ArrowInput, ParquetInput
from llm.readers.sources import Source
from llm.readers.text import (
    BLOCK,
    LineReader,
    ParallelText,
    TextInput,
    conll_sentences,
    is_blank,
    looks_like_conll,
)
from llm.readers.wet import WetInput

log = logging.getLogger(__name__)


T = TypeVar("T", bound=Source | tfds.TfdsShard)
TokenOpener = Callable[[Sequence[Source]], list[Input]]

_READERS: dict[str, type[FileInput]] = {
    ".jsonl": JsonInput,
    ".ndjson": JsonInput,
    ".json": JsonInput,
    ".csv": CsvInput,
    ".tsv": CsvInput,
    ".parquet": ParquetInput,
    ".arrow": ArrowInput,
    ".feather": ArrowInput,
    ".wet": WetInput,
}
_DEFAULTS = ReadOptions()
_TABLE_HEADER = re.compile(rb'(^|\t)"?(tokens|words|text|sentence)"?\s*(\t|$)', re.IGNORECASE)


def open_inputs(
    names: Sequence[str],
    options: ReadOptions = _DEFAULTS,
    *,
    targets: Sequence[str] = (),
    tokens: TokenOpener | None = None,
    training: bool = True,
    quiet: bool = False,
) -> list[Input]:
    """The inputs that paths, globs, URLs and TFDS names stand for, in the order given.

    `targets` are files aligned with the others, and `tokens` opens token files. A folder with several splits
    gives its training split for `training`, and is otherwise refused. Unless `quiet`, its files are logged.
    """

    def files(name: str) -> list[Source]:
        return selection.select_files(name, options.encoding, training, quiet)

    if targets:
        return _open_parallel(names, targets, options, files)
    field, target_field = options.text_field or "text", options.target_field
    if target_field is not None and field.lower() == target_field.lower():
        raise UserError(f"--text-field and --target-field are both '{field}'; name two fields.")

    found: list[Source | tfds.TfdsShard] = []
    for name in names:
        found += tfds.open_dataset(name, options, training) if tfds.is_dataset(name) else files(name)
    found = _without_repeats(found)
    sources = [each for each in found if isinstance(each, Source)]
    without_fields = [source for source in sources if source.suffix not in RECORDS]
    if without_fields and target_field is not None:
        raise UserError(
            f"{without_fields[0].name}: --target-field is for JSON Lines and other files with fields, but "
            "this is plain text. Leave it out, or name its format, as in csv:PATH."
        )
    if field != "text" and len(without_fields) == len(found):
        raise UserError(
            "--text-field is for JSON Lines and other files with fields, but every input is plain text. "
            "If one is not, name its format, as in csv:PATH."
        )
    if training and not quiet:
        _warn_of_named_splits(names, sources)

    token_inputs = _open_token_files([source for source in sources if source.suffix in TOKENS], tokens)
    inputs: list[Input] = []
    for each in found:
        if not isinstance(each, Source):
            inputs.append(each)
        elif each.suffix in TOKENS:
            inputs += token_inputs.pop(_stem(each.name), [])
        else:
            inputs.append(_READERS.get(each.suffix, TextInput)(each, options))
    assert not token_inputs
    return inputs


def _without_repeats(found: Iterable[T]) -> list[T]:
    """Without the files, and the examples of a TFDS shard, that an earlier input has given."""
    kept: list[T] = []
    taken: dict[object, list[range]] = collections.defaultdict(list)
    for each in found:
        source = each if isinstance(each, Source) else each.source
        span = range(1) if isinstance(each, Source) else range(each.skip, each.skip + each.take)
        earlier = taken[source.identity]
        if any(span[0] in other and span[-1] in other for other in earlier):
            continue
        if any(span.start < other.stop and other.start < span.stop for other in earlier):
            raise UserError(f"Two slices overlap in {source.name}. Give one slice that covers both.")
        earlier.append(span)
        kept.append(each)
    return kept


def _warn_of_named_splits(names: Sequence[str], sources: Sequence[Source]) -> None:
    """A shell turns data/* into names, and a file that is named is read."""
    given = {posixpath.basename(name) for name in names}
    by_name = {posixpath.basename(source.path): source for source in sources}
    splits = selection.infer_splits({file: source for file, source in by_name.items() if file in given}) or {}
    held_out = [file for file, split in splits.items() if split not in (None, selection.TRAIN)]
    if held_out and selection.TRAIN in splits.values():
        log.warning(
            f"{held_out[0]} is read beside the training split, since it is named. Quote a glob to avoid that."
        )


def _open_token_files(sources: Sequence[Source], tokens: TokenOpener | None) -> dict[str, list[Input]]:
    """By their stems, since a .bin and its .idx are one input."""
    by_stem = collections.defaultdict(list)
    if sources:
        if tokens is None:
            name = sources[0].name
            raise UserError(f"{name} holds tokens, not text. Only `llm data prepare` imports such files.")
        for each in tokens(sources):
            by_stem[_stem(each.name)].append(each)
    return by_stem


def _stem(name: str) -> str:
    return name.rpartition("://")[2].rpartition(".")[0]


def _open_parallel(
    names: Sequence[str],
    target_names: Sequence[str],
    options: ReadOptions,
    files: Callable[[str], list[Source]],
) -> list[Input]:
    if options.target_field is not None:
        raise UserError("Give --target for aligned text files or --target-field for fields, not both.")
    not_lines = (
        "--target pairs the lines of text files. "
        "For records with fields, name the second field with --target-field."
    )
    for name in (*names, *target_names):
        if tfds.is_dataset(name):
            raise UserError(f"{name}: {not_lines}")
    sources = _without_repeats(source for name in names for source in files(name))
    targets = _without_repeats(source for name in target_names for source in files(name))
    for source in sources + targets:
        if source.suffix in RECORDS | TOKENS:
            raise UserError(f"{source.name}: {not_lines}")
    if len(sources) != len(targets):
        raise UserError(
            f"There are {len(sources)} input file(s) and {len(targets)} of --target. "
            "Give one target for each input, in the same order: repeat --target, or quote its glob."
        )
    if options.split not in (None, "line"):
        raise UserError(f"--target pairs files line by line; leave out --split {options.split}.")
    if options.text_field not in (None, "text"):
        raise UserError("--target pairs the lines of text files, which have no fields; drop --text-field.")
    return [ParallelText(source, options, target) for source, target in zip(sources, targets, strict=True)]


class Texts:
    """The documents' strings, as often as asked. Pairs give source, target, source, and so on."""

    def __init__(self, inputs: Sequence[Input], skip_bad: bool = False) -> None:
        self.inputs = inputs
        self.stats = ReadStats(skip_bad)
        """Of the last pass."""

    def __iter__(self) -> Iterator[str]:
        self.stats = stats = ReadStats(self.stats.skip_bad)
        for record in itertools.chain.from_iterable(each.records() for each in self.inputs):
            if (document := stats.load(record)) is not None:
                yield document.text
                if document.target is not None:
                    yield document.target


class ParsedRecord(NamedTuple):
    """A whole record, parsed: for evaluation, fine-tuning and scaling fits."""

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
) -> Iterator[ParsedRecord]:
    """Whole records, in order. Blank rows, and blank lines of plain text, are left out unless `keep_empty`.

    A table without a `header` has the fields 1, 2 and so on; `expected` names help to guess if it has one.
    SQuAD's JSON gives a record for each question. A line of plain text is a `text`, or with aligned `targets`
    a `source` and a `target`. With `conll`, plain text and TSV give each sentence's `tokens` and `tags`; if
    that is None, they do where they look so.
    """
    options = RecordOptions(
        split="line", encoding=encoding, header=header, expected=tuple(expected), keep_empty=keep_empty
    )
    for each in open_inputs(names, options, targets=targets, training=training):
        if isinstance(each, TextInput) or (
            isinstance(each, CsvInput) and conll is not False and _may_be_conll(each)
        ):
            records = _line_records(LineReader(each.source, encoding), conll, keep_empty)
        else:
            records = _field_records(each, not targets, keep_empty)
        yield from (record._replace(file=each.name) for record in records)


def _may_be_conll(table: CsvInput) -> bool:
    """A TSV file may, unless its header says that each cell holds a whole sentence."""
    if table.source.suffix != ".tsv":
        return False
    reader = LineReader(table.source, table.options.encoding, ahead=BLOCK)
    first = next((line for *_, line in reader.lines() if not is_blank(line)), b"")
    return not _TABLE_HEADER.search(first)


def _line_records(reader: LineReader, conll: bool | None, keep_empty: bool) -> Iterator[ParsedRecord]:
    if conll or (conll is None and looks_like_conll(reader)):
        yield from (ParsedRecord(fields, where, named=False) for fields, where in conll_sentences(reader))
        return
    for _, number, line in reader.lines():
        text = "" if is_blank(line) else reader.decode(line, number).rstrip("\r\n")
        if text or keep_empty:
            yield ParsedRecord({"text": text}, reader.where(number), named=False)


def _field_records(file: Input, named: bool, keep_empty: bool) -> Iterator[ParsedRecord]:
    for record in file.records():
        document = record.load()
        fields = {name: _decode_bytes(value) for name, value in document.fields.items()}
        if fields.keys() <= {"data", "version"} and _are_objects(fields.get("data")):  # as SQuAD has them
            for number, inner in enumerate(fields["data"], 1):
                yield from _flatten_squad(ParsedRecord(inner, f"{file.name}, entry {number}"))
        elif keep_empty or any(not isinstance(value, str) or value.strip() for value in fields.values()):
            yield from _flatten_squad(ParsedRecord(fields, document.where, named))


def _decode_bytes(value: Any, depth: int = 4) -> Any:
    """TFDS and Parquet hold text as bytes. Those that are no UTF-8, such as an image's, stay as they are."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeError):
            return value.decode()
    elif depth and isinstance(value, Mapping):
        return {name: _decode_bytes(each, depth - 1) for name, each in value.items()}
    elif depth and isinstance(value, list):
        return [_decode_bytes(each, depth - 1) for each in value]
    return value


def _flatten_squad(article: ParsedRecord) -> Iterator[ParsedRecord]:
    """A SQuAD article's questions, in the flat form that Hugging Face has. Any other record as it is."""
    paragraphs = article.fields.get("paragraphs")
    if not (paragraphs and _are_objects(paragraphs) and "qas" in paragraphs[0]):
        yield article
        return
    for paragraph_number, paragraph in enumerate(paragraphs, 1):
        where = f"{article.where}, paragraph {paragraph_number}"
        if not _are_objects(paragraph.get("qas")):
            raise UserError(f"{where}: as in SQuAD, 'qas' must be a list of objects.")
        for number, question in enumerate(paragraph["qas"], 1):
            fields = {
                "id": question.get("id"),
                "title": article.fields.get("title"),
                "context": paragraph.get("context"),
                "question": question.get("question"),
            }
            answers = [] if question.get("is_impossible") is True else question.get("answers")
            if _are_objects(answers):
                fields["answers"] = {key: [x.get(key) for x in answers] for key in ("text", "answer_start")}
            elif answers is not None:
                raise UserError(
                    f"{where}, question {number}: as in SQuAD, 'answers' must be a list of objects."
                )
            yield ParsedRecord(fields, f"{where}, question {number}")


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)
