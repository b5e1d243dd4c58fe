"""From the names and options on a command line to the inputs that they ask for."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from llm import storage
from llm.errors import UserError
from llm.readers import tfds
from llm.readers.aligned import Aligned
from llm.readers.base import Input, Options, Tally
from llm.readers.columns import Arrow, Parquet
from llm.readers.csvs import Csv
from llm.readers.files import File
from llm.readers.jsons import Json
from llm.readers.sources import Source, find_sources
from llm.readers.text import Text
from llm.readers.wet import Wet

_FORMATS: dict[str, type[File]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Json),
    **dict.fromkeys((".csv", ".tsv"), Csv),
    **dict.fromkeys((".arrow", ".feather"), Arrow),
    ".parquet": Parquet,
    ".wet": Wet,
}
_TOKENS = (".bin", ".idx")
# Read as plain text, these would train a model on their markup.
_UNREADABLE = {
    **dict.fromkeys((".tar", ".tgz", ".zip", ".7z", ".rar"), "Unpack it."),
    **dict.fromkeys((".warc", ".wat"), "Give the crawl's WET files, which hold the pages' text."),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save the sheet as CSV."),
}
_DEFAULTS = Options()


def open_inputs(
    names: Sequence[str],
    options: Options = _DEFAULTS,
    *,
    targets: Sequence[str] = (),
    tokens: Callable[[Sequence[Source]], list[Input]] | None = None,
) -> list[Input]:
    """In the order given. `targets` are files aligned with the others, and `tokens` opens files of ids."""
    if targets:
        return _aligned(names, targets, options)
    field, target_field = options.text_field or "text", options.target_field
    if target_field is not None and field.lower() == target_field.lower():
        raise UserError(f"--text-field and --target-field are both '{field}'; name two fields.")

    found: dict[Source | str, None] = {}
    for name in names:
        found |= {name: None} if tfds.claims(name) else dict.fromkeys(_readable([_with_ending(name)]))
    plain = [each for each in found if isinstance(each, Source) and each.suffix not in _FORMATS]
    if plain and target_field is not None:
        raise UserError(
            f"{plain[0].name}: --target-field is for JSON Lines and other files with fields, but this name "
            "does not end in .jsonl, .csv or the like. Rename the file, or leave it out."
        )
    if field != "text" and len(plain) == len(found):
        raise UserError(
            "--text-field is for JSON Lines and other files with fields, "
            "but no input's name ends in .jsonl, .csv or the like."
        )

    imported = _imported([source for source in plain if source.suffix in _TOKENS], tokens)
    inputs: list[Input] = []
    for each in found:
        if isinstance(each, str):
            inputs += tfds.open_dataset(each, options)
        else:
            inputs += imported[each] if each in imported else [_FORMATS.get(each.suffix, Text)(each, options)]
    return inputs


def _with_ending(name: str) -> str:
    """Megatron names a pair by what comes before .bin and .idx."""
    if "://" in name or storage.status(Path(name)):
        return name
    return f"{name}.bin" if storage.is_file(Path(f"{name}.idx")) else name


def _readable(names: Sequence[str]) -> list[Source]:
    sources = find_sources(names)
    for source in sources:
        if fix := _UNREADABLE.get(source.suffix):
            raise UserError(f"{source.name}: cannot read {source.suffix} files. {fix}")
    return sources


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


def _aligned(names: Sequence[str], target_names: Sequence[str], options: Options) -> list[Input]:
    if options.target_field is not None:
        raise UserError("Give --target for aligned text files or --target-field for fields, not both.")
    others = [name for name in (*names, *target_names) if tfds.claims(name)]
    sources, targets = ([] if others else _readable(side) for side in (names, target_names))
    others += [source.name for source in (*sources, *targets) if source.suffix in (*_FORMATS, *_TOKENS)]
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
