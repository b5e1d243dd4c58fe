"""From the names and options on a command line to the inputs that they ask for."""

import itertools
import logging
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from llm.errors import UserError
from llm.readers import selection, splits, tfds
from llm.readers.base import Input, Options, Tally
from llm.readers.columns import Arrow, Parquet
from llm.readers.csvs import Csv
from llm.readers.files import File
from llm.readers.formats import RECORDS, TOKENS
from llm.readers.jsons import Json
from llm.readers.sources import Source
from llm.readers.text import Aligned, Text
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
    named = splits.by_path({file: source for file, source in sources.items() if file in given}) or {}
    held_out = [file for file, split in named.items() if split not in (None, splits.TRAIN)]
    if held_out and splits.TRAIN in named.values():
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
        self.inputs, self.tally = inputs, Tally(skip_bad)

    def __iter__(self) -> Iterator[str]:
        self.tally = tally = Tally(self.tally.skip_bad)
        for record in itertools.chain.from_iterable(each.records() for each in self.inputs):
            if (document := tally.load(record)) is not None:
                yield document.text
                if document.target is not None:
                    yield document.target
