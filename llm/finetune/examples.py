"""A task's examples, from users' files."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llm.config.finetune import FinetuneConfig, LabelFormat
from llm.errors import UserError
from llm.evaluation.task import FORMATS, Question, label_format
from llm.finetune import labels
from llm.finetune.columns import CHOICES, LABEL, TEXT, Columns, choose, remembered
from llm.readers.fields import listed, lookup
from llm.readers.inputs import Entry, read_records
from llm.tokenizer import Tokenizer
from llm.tokenizer.prompts import MarkerCount

log = logging.getLogger(__name__)


_SAMPLE = 200  # records by which the fields are chosen
_WRITTEN = ("seq2seq", "complete")
_HALF = re.compile("[\ud800-\udfff]")


class Example(NamedTuple):
    texts: tuple[str, ...]
    """A text or a pair; for `tag` the words; for `span` the question and the context."""
    choices: tuple[str, ...]
    label: Any
    """A class's name or number as text; a score; a choice's place; a tag for each word; each answer's text
    and start; or the texts that would be right. None if labels were not read."""
    where: str
    fields: Mapping[str, Any]
    file: str = ""

    @property
    def empty(self) -> bool:
        return not "".join((*self.texts, *self.choices)).strip()


@dataclasses.dataclass(frozen=True)
class Examples:
    items: Sequence[Example]
    columns: Columns | None
    """None if the format gives the fields no names."""
    label_format: LabelFormat | None = None
    """How the labels named their choices."""

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Example]:
        return iter(self.items)

    @property
    def labelled(self) -> bool:
        return self.items[0].label is not None

    @property
    def fields(self) -> list[Mapping[str, Any]]:
        return [example.fields for example in self]

    @functools.cached_property
    def digest(self) -> str:
        """Of what a model learns from them, whatever their files are called."""
        return hashlib.sha256(json.dumps([example[:3] for example in self]).encode()).hexdigest()[:16]

    def limited(self, count: int | None) -> "Examples":
        return dataclasses.replace(self, items=self.items[:count])

    def check_special_tokens(self, tokenizer: Tokenizer, config: FinetuneConfig) -> None:
        """Counts the examples that spell one, and refuses a file that is written in them."""
        counts: dict[str, MarkerCount] = collections.defaultdict(MarkerCount)
        for each in self:
            targets = each.label or () if config.task in _WRITTEN else ()
            counts[each.file].add(tokenizer, *each.texts, *each.choices, *targets)
        for name, count in counts.items():
            count.check(name, config.special_tokens)

    def split(self, share: float, by: slice = slice(None)) -> tuple["Examples", "Examples"]:
        """Those to train on, and those held out. Examples whose texts `by` are the same stay together."""
        texts = (json.dumps([text.casefold().split() for text in each.texts[by]]) for each in self)
        keys = [hashlib.sha256(text.encode()).digest() for text in texts]
        distinct = sorted(set(keys))
        if not 0 < (count := round(share * len(distinct))) < len(distinct):
            raise UserError(
                f"Holding out {share:g} of {len(distinct):,} different text(s) leaves none on one side. "
                "Change --hold-out, or give --valid."
            )
        held = [key < distinct[count] for key in keys]
        sides = (
            [each for each, is_held in zip(self, held, strict=True) if is_held == x] for x in (False, True)
        )
        return dataclasses.replace(self, items=next(sides)), dataclasses.replace(self, items=next(sides))


def check_overlap(train: Examples, valid: Examples) -> None:
    """Refuses validation examples that are mostly training examples, and reports a smaller overlap."""

    def key(example: Example) -> tuple[str, ...]:
        texts, choices = ([" ".join(x.casefold().split()) for x in each] for each in example[:2])
        return *texts, *sorted(choices)

    trained, held = collections.Counter(map(key, train)), collections.Counter(map(key, valid))
    shared = [each for each in valid if key(each) in trained]
    if not shared:
        return
    found = f"{len(shared):,} of {len(valid):,} validation examples are also training examples"
    # Where most texts recur within the training files, as short commands do, any fair sample shares them.
    recurring = 2 * sum(count for count in trained.values() if count > 1) > len(train)
    if trained == held or (2 * len(shared) > len(valid) and not recurring):
        raise UserError(
            f"{found}, such as {shared[0].where}, so their score would reward memorising. Give --valid other "
            "examples, or split one file with --hold-out 0.1."
        )
    log.warning(f"{found}, which flatters their score. The first is at {shared[0].where}.")


def read_examples(
    names: Sequence[str],
    config: FinetuneConfig,
    labelled: bool = True,
    targets: Sequence[str] = (),
    like: FinetuneConfig | None = None,
    *,
    training: bool = False,
    by_record: bool = False,
) -> Examples:
    """`targets` hold a label or a target on each line. `like` says how the training file was read.

    Without labels, every row is an example, even an empty one. With `training`, a folder gives that split.
    `by_record` reads each choice's label on its own, for a run that began without `finetune.label_format`.
    """
    writes = config.task in _WRITTEN
    given = [
        name
        for each in (config, like or config)
        for name in (*each.text_fields, *each.choice_fields, each.label_field or "")
    ]
    expected = [part for name in given for part in name.split(",") if part]
    conll = config.task == "tag" and ((labelled and not targets) or None)
    aligned = targets if writes else ()
    entries = list(
        read_records(
            names,
            config.encoding,
            header=config.header,
            expected=expected,
            targets=aligned,
            conll=conll,
            training=training,
            keep_empty=not labelled,
        )
    )
    sample = list(itertools.islice(itertools.filterfalse(_is_blank, entries), _SAMPLE))
    if not sample:
        raise UserError(f"There is no example in {', '.join(names)}.")
    if targets and not writes:
        entries, config = _with_labels(entries, targets, config.encoding), config.replace(label_field="label")
        sample = entries[:_SAMPLE]
    config = remembered(sample[0], config, like) if like else config
    columns = choose(sample, config, labelled)
    if like and like.text_fields and len(like.text_fields) != len(columns.texts):
        raise UserError(
            f"{names[0]}: the model learned from {listed(like.text_fields)}, and would read "
            f"{listed(columns.texts)} here. Name as many fields, with {TEXT}."
        )
    if sample[0].named and not (config.text_fields and (config.label_field or not labelled)):
        said = (
            f"{name} {listed(filter(None, each))}"
            for name, each in zip(columns._fields, (*columns[:2], [columns.label]), strict=True)
            if any(each)
        )
        log.info(f"{names[0]}: reading {'; '.join(said)}.")

    reader = _Reader(config, columns)
    examples = [example for entry in entries if (example := reader.example(entry))]
    for what, places in reader.notes.items():
        log.warning(f"{len(places):,} example(s) {what}; the first is at {places[0]}.")
    if not examples:
        raise UserError(f"No example is left of the {len(entries):,} in {', '.join(names)}.")
    found = Examples(examples, columns if sample[0].named else None)
    if config.task == "choice" and labelled:
        return _with_right_choices(found, config, like.label_format if like else None, by_record)
    return found


def _is_blank(entry: Entry) -> bool:
    return all(x is None or (isinstance(x, str) and not x.strip()) for x in entry.fields.values())


def _with_right_choices(
    examples: Examples, config: FinetuneConfig, known: LabelFormat | None, by_record: bool
) -> Examples:
    """With each label as its choice's index."""
    fields = examples.columns.choices if examples.columns else ()
    spelled = labels.folded if by_record else labels.spelled
    questions = [
        Question([spelled(each.label)], list(map(spelled, each.choices)), each.where, fields)
        for each in examples
    ]
    form: LabelFormat | None = None
    forms: list[LabelFormat] = ["from_0", "text", "field", "letter"]  # by record, the first that fits
    if not by_record or not all(any(map(each.indices, forms)) for each in questions):
        named = len(fields) > 1 and not fields[0].isdecimal()
        allowed = [each for each in FORMATS if named or each != "field"]
        if config.label_format:
            allowed = [config.label_format]
        form = label_format(questions, "finetune.label_format", allowed, known)
        forms = [form]
    items = [
        each._replace(label=next(filter(None, map(question.indices, forms)))[0])
        for each, question in zip(examples, questions, strict=True)
    ]
    return Examples(items, examples.columns, form)


def _with_labels(entries: list[Entry], names: Sequence[str], encoding: str) -> list[Entry]:
    lines = list(read_records(names, encoding))
    if len(lines) != len(entries) or any(len(line.fields) > 1 for line in lines):
        raise UserError(
            f"{', '.join(names)} must hold one label a line for {len(entries):,} examples, "
            f"and has {len(lines):,} line(s). Check that the files belong together."
        )
    return [
        entry._replace(fields={**entry.fields, "label": next(iter(line.fields.values()))})
        for entry, line in zip(entries, lines, strict=True)
    ]


class _Reader:
    def __init__(self, config: FinetuneConfig, columns: Columns) -> None:
        self._task, self._columns, self._mapped = config.task, columns, labels.Mapped(config.label_map)
        self.notes: dict[str, list[str]] = {}

    def example(self, entry: Entry) -> Example | None:
        fields, where, columns = entry.fields, entry.where, self._columns
        if columns.label is None and _is_blank(entry):
            return Example((), (), None, where, fields, entry.file)
        values = [lookup(fields, name, where, TEXT)[1] for name in columns.texts]
        texts = tuple(_text(x, where, TEXT) for x in (_words(values[0]) if self._task == "tag" else values))
        values = [lookup(fields, name, where, CHOICES)[1] for name in columns.choices]
        choices = [_text(x, where, CHOICES) for each in values for x in _listed(each, len(values) == 1)]
        while choices and not choices[-1].strip():  # a table has columns for the most choices
            choices.pop()
        example = Example(texts, tuple(choices), None, where, fields, entry.file)
        if columns.label is None and example.empty:
            return example
        if self._task == "choice" and len(choices) < 2:
            raise UserError(f"{where}: there are fewer than two choices; see {CHOICES}.")
        if self._task == "span" and len(texts) != 2:
            raise UserError(f"{where}: span needs a question and a context, as in SQuAD's JSON.")
        if columns.label is None:
            return example
        label = getattr(self, f"_{self._task}")(lookup(fields, columns.label, where, LABEL)[1], example)
        if label is None:
            return None
        if example.empty and self._task != "complete":
            self._note("are left out, as they have no text", where)
            return None
        if self._task != "complete" and not all(map(str.strip, texts)):
            self._note("have an empty text", where)
        return example._replace(label=label)

    def _note(self, what: str, where: str) -> None:
        self.notes.setdefault(what, []).append(where)

    def _classify(self, value: Any, example: Example) -> str | None:
        if (label := self._mapped(value, example.where, minus_one=self._task == "regress")) is None:
            self._note("are left out by finetune.label_map", example.where)
        return label

    def _regress(self, value: Any, example: Example) -> float | None:
        if (label := self._classify(value, example)) is None:
            return None
        if (score := labels.number(label)) is None or abs(score) > 1e18:  # its square must fit float32
            raise UserError(
                f"{example.where}: the score {label!r:.60} is not a plain number, such as 1234.5."
            )
        return score

    _choice = _classify

    def _tag(self, value: Any, example: Example) -> tuple[str, ...]:
        tags, where = _words(value), example.where
        if len(tags) != len(example.texts):
            raise UserError(f"{where}: there are {len(example.texts)} word(s) and {len(tags)} tag(s).")
        return tuple(self._mapped(tag, f"{where}, word {n}") or "O" for n, tag in enumerate(tags, 1))

    def _span(self, value: Any, example: Example) -> tuple[tuple[str, int], ...]:
        if isinstance(value, list) and all(isinstance(each, dict) for each in value):
            value = {key: [each.get(key) for each in value] for key in ("text", "answer_start")}
        if not isinstance(value, dict):
            value = {"text": value, "answer_start": example.fields.get("answer_start")}
        if "text" not in value:
            raise UserError(f"{example.where}: the answers have {listed(value)}, and no 'text'; see {LABEL}.")
        (_, context), where, answers = example.texts, example.where, list[tuple[str, int]]()
        starts = itertools.chain(_listed(value.get("answer_start")), itertools.repeat(None))
        for text, start in zip(
            (_text(x, where, LABEL) for x in _listed(value["text"])), starts, strict=False
        ):
            if not (bare := text.strip()):
                continue
            stated = labels.whole(labels.spelled(start))
            near = (stated or 0) + text.index(bare)
            found = [match.start() for match in re.finditer(f"(?={re.escape(bare)})", context)]
            if not found:
                raise UserError(
                    f"{where}: the answer {bare!r:.60} is not in the context. Copy it from there."
                )
            if stated is not None and near not in found and not answers:
                self._note("have a wrong answer_start, and take the nearest place with that text", where)
            answers.append((bare, min(found, key=lambda at: abs(at - near))))
        return tuple(answers)

    def _seq2seq(self, value: Any, example: Example) -> tuple[str, ...] | None:
        texts = tuple(
            text for each in _listed(value, False) if (text := _text(each, example.where, LABEL)).strip()
        )
        if not texts:
            self._note("are left out, as they have no target", example.where)
        return texts or None

    _complete = _seq2seq


def _text(value: Any, where: str, option: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise UserError(f"{where}: a field holds a {type(value).__name__}, not text; see {option}.")
    text = "" if value is None or value != value else str(value)
    if half := _HALF.search(text):
        raise UserError(f"{where}: {half[0]!a} is half of a character; remove or complete it.")
    return text


def _listed(value: Any, parse: bool = False) -> list[Any]:
    """With `parse`, a cell may hold a list in JSON."""
    if parse and isinstance(value, str) and value.startswith("["):
        try:
            return list(json.loads(value))
        except (ValueError, RecursionError):
            pass
    return value if isinstance(value, list) else [value]


def _words(value: Any) -> list[Any]:
    found = _listed(value, True)
    return str(value or "").split() if found == [value] else found
