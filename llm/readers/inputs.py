"""From the names and options on a command line to the inputs that they ask for.

Users' files as whole records, for those who need more of them than one text.
"""

import contextlib
import itertools
import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from llm.errors import UserError
from llm.readers import selection, tfds
from llm.readers.base import File, Input, Options, ReadStats, Whole
from llm.readers.csvs import Csv
from llm.readers.formats import RECORDS, TOKENS
from llm.readers.jsons import Json
from llm.readers.parquet import Arrow, Parquet
from llm.readers.selection import TRAIN, by_path
from llm.readers.sources import Source
from llm.readers.text import BLOCK, Aligned, LineReader, Text, conll_sentences, has_conll_columns, is_blank
from llm.readers.wet import Wet

log = logging.getLogger(__name__)


_FORMATS: dict[str, type[File]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Json),
    **dict.fromkeys((".csv", ".tsv"), Csv),
    **dict.fromkeys((".arrow", ".feather"), Arrow),
    ".parquet": Parquet,
    ".wet": Wet,
}
_DEFAULTS = Options()
T = TypeVar("T", bound=Source | tfds.Shard)

_DEPTH = 4  # of the nested fields whose bytes are decoded
_SENTENCES_IN_CELLS = re.compile(rb'(^|\t)"?(tokens|words|text|sentence)"?\s*(\t|$)', re.IGNORECASE)


def open_inputs(
    names: Sequence[str],
    options: Options = _DEFAULTS,
    *,
    targets: Sequence[str] = (),
    tokens: Callable[[Sequence[Source]], list[Input]] | None = None,
    training: bool = True,
    quiet: bool = False,
) -> list[Input]:
    """In the order given. `targets` are files aligned with the others, and `tokens` opens files of ids.

    A folder with several splits gives its training split for `training`, and is otherwise refused.
    Unless `quiet`, each folder's files are logged.
    """

    def files(name: str) -> list[Source]:
        return selection.select(name, options.encoding, training, quiet)

    if targets:
        return _aligned(names, targets, options, files)
    field, target_field = options.text_field or "text", options.target_field
    if target_field is not None and field.lower() == target_field.lower():
        raise UserError(f"--text-field and --target-field are both '{field}'; name two fields.")

    found: list[Source | tfds.Shard] = []
    for name in names:
        found += tfds.open_dataset(name, options, training) if tfds.claims(name) else files(name)
    found = _once(found)
    plain = [each for each in found if isinstance(each, Source) and each.suffix not in RECORDS]
    if plain and target_field is not None:
        raise UserError(
            f"{plain[0].name}: --target-field is for JSON Lines and other files with fields, but this is "
            "plain text. Leave it out, or name its format, as in csv:PATH."
        )
    if field != "text" and len(plain) == len(found):
        raise UserError(
            "--text-field is for JSON Lines and other files with fields, but every input is plain text. "
            "If one is not, name its format, as in csv:PATH."
        )
    if training and not quiet:
        _warn_of_named_splits(names, found)

    imported = _imported([source for source in plain if source.suffix in TOKENS], tokens)
    inputs: list[Input] = []
    for each in found:
        if isinstance(each, Source):
            inputs += imported[each] if each in imported else [_FORMATS.get(each.suffix, Text)(each, options)]
        else:
            inputs.append(each)
    return inputs


def _once(found: Iterable[T]) -> list[T]:
    """Without the files, and the examples of a TFDS shard, that an earlier input has given."""
    kept: list[T] = []
    taken: dict[object, list[range]] = {}
    for each in found:
        source = each if isinstance(each, Source) else each.source
        span = range(1) if isinstance(each, Source) else range(each.skip, each.skip + each.take)
        earlier = taken.setdefault(source.identity, [])
        if any(span[0] in other and span[-1] in other for other in earlier):
            continue
        if any(span.start < other.stop and other.start < span.stop for other in earlier):
            raise UserError(f"Two slices overlap in {source.name}. Give one slice that covers both.")
        earlier.append(span)
        kept.append(each)
    return kept


def _warn_of_named_splits(names: Sequence[str], found: Sequence[object]) -> None:
    """A shell turns data/* into names, and a file that is named is read."""
    given = {posixpath.basename(name) for name in names}
    sources = {posixpath.basename(each.path): each for each in found if isinstance(each, Source)}
    named = by_path({file: source for file, source in sources.items() if file in given}) or {}
    held_out = [file for file, split in named.items() if split not in (None, TRAIN)]
    if held_out and TRAIN in named.values():
        log.warning(
            f"{held_out[0]} is read beside the training split, since it is named. Quote a glob to avoid that."
        )


def _imported(
    sources: Sequence[Source], tokens: Callable[[Sequence[Source]], list[Input]] | None
) -> dict[Source, list[Input]]:
    """Each input of tokens, under the first of the files that it has its name from."""
    if not sources:
        return {}
    if tokens is None:
        raise UserError(
            f"{sources[0].name} holds tokens, not text. Only `llm data prepare` imports such files."
        )

    def stem(name: str) -> str:
        return name.rpartition("://")[2].rpartition(".")[0]

    places = {stem(source.name): source for source in reversed(sources)}
    imported: dict[Source, list[Input]] = {source: [] for source in sources}
    place = sources[0]
    for each in tokens(sources):
        place = places.get(stem(each.name), place)
        imported[place].append(each)
    return imported


def _aligned(
    names: Sequence[str], target_names: Sequence[str], options: Options, files: Callable[[str], list[Source]]
) -> list[Input]:
    if options.target_field is not None:
        raise UserError("Give --target for aligned text files or --target-field for fields, not both.")
    others = [name for name in (*names, *target_names) if tfds.claims(name)]
    sources, targets = (
        [] if others else _once(source for name in side for source in files(name))
        for side in (names, target_names)
    )
    others += [source.name for source in (*sources, *targets) if source.suffix in RECORDS | TOKENS]
    if others:
        raise UserError(
            f"{others[0]}: --target pairs the lines of text files. "
            "For records with fields, name the second field with --target-field."
        )
    if len(sources) != len(targets):
        raise UserError(
            f"There are {len(sources)} input file(s) and {len(targets)} of --target. "
            "Give one target for each input, in the same order: repeat --target, or quote its glob."
        )
    if options.split not in (None, "line"):
        raise UserError(f"--target pairs files line by line; leave out --split {options.split}.")
    if options.text_field not in (None, "text"):
        raise UserError("--target pairs the lines of text files, which have no fields; drop --text-field.")
    return [Aligned(source, options, target) for source, target in zip(sources, targets, strict=True)]


class Texts:
    """The documents' strings, as often as asked. Pairs give source, target, source, and so on."""

    def __init__(self, inputs: Sequence[Input], skip_bad: bool = False) -> None:
        self.inputs, self.tally = inputs, ReadStats(skip_bad)

    def __iter__(self) -> Iterator[str]:
        self.tally = tally = ReadStats(self.tally.skip_bad)
        for record in itertools.chain.from_iterable(each.records() for each in self.inputs):
            if (document := tally.load(record)) is not None:
                yield document.text
                if document.target is not None:
                    yield document.target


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
            entries = _plain(LineReader(each.source, encoding), conll, keep_empty)
        else:
            entries = _fielded(each, not targets, keep_empty)
        yield from (entry._replace(file=each.name) for entry in entries)


def _is_conll(table: Csv) -> bool:
    if table.source.suffix != ".tsv":
        return False
    stream = LineReader(table.source, table.options.encoding, ahead=BLOCK)
    first = next((line for *_, line in stream.lines() if not is_blank(line)), b"")
    return not _SENTENCES_IN_CELLS.search(first)


def _plain(stream: LineReader, conll: bool | None, keep_empty: bool) -> Iterator[Entry]:
    if conll or (conll is None and has_conll_columns(stream)):
        yield from (Entry(fields, where, False) for fields, where in conll_sentences(stream))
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
