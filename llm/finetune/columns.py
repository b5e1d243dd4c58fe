"""Column inference: which fields of a file hold the text, the choices and the label."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llm.config.finetune import TaskConfig
from llm.errors import UserError
from llm.evaluation.examples import CHOICE_FIELD
from llm.finetune.labels import parse_number
from llm.readers.fields import find_key, listed, lookup
from llm.readers.inputs import ParsedRecord

# The options that name the fields, for messages.
TEXT = "--text-field"
CHOICES = "finetune.choice_fields"
LABEL = "--label-field"

_TARGET_NAMES = "target completion output response answer summary tgt label"
_LABEL_NAMES = {  # the first wins over the others
    "classify": "label labels gold_label class category sentiment target rating score",
    "regress": "label labels score similarity rating target",
    "choice": "label labels answer answerkey target",
    "tag": "tags ner_tags labels label",
    "span": "answers answer",
    "seq2seq": _TARGET_NAMES,
    "complete": _TARGET_NAMES,
}
_ID_NAME = re.compile(r"(?i:|#|idx|ind|index|unnamed.*|(.*[_. -]|g?u{0,2}|q)id\d?)|.*[a-z]I[Dd]")
_CHOICE_LISTS = ("choices", "options", "endings", "choices.text")
_PAIR_NAMES = re.compile(  # two names, sorted
    r"(.*)[1a] \1[2b]|hypothesis premise|input instruction|context instruction"
    r"|(answer|article|context|document|paragraph|passage|premise) (query|question)|question (sentence|text)"
)
_FIRST_OF_A_PAIR = ("premise", "sentence1", "question1", "text1", "text_a", "instruction")

Values = Mapping[str, list[Any]]
"""The first values of each column that has no role yet."""


class Columns(NamedTuple):
    texts: tuple[str, ...]
    choices: tuple[str, ...]
    label: str | None


def infer_columns(sample: Sequence[ParsedRecord], config: TaskConfig, labelled: bool) -> Columns:
    """Those that `config` names, and for the rest those that the first records leave no doubt about."""
    first, task = sample[0], config.task
    if not first.named:
        text, *others = first.fields
        if labelled and not others:
            raise UserError(
                f"{first.where}: there is no label. A file with fields needs a name like .csv, .tsv or "
                ".jsonl; the lines of plain text need a file of targets, and CoNLL's words a column of tags."
            )
        return Columns((text,), (), others[0] if labelled else None)

    free: dict[str, list[Any]] = {}
    for entry in sample:
        for name, value in _leaves(entry.fields):
            free.setdefault(name, []).append(value)

    def take(names: Iterable[str], option: str) -> None:
        keys = {lookup(first.fields, name, first.where, option)[0] for name in names}
        for name in [name for name in free if name in keys or name.partition(".")[0] in keys]:
            del free[name]

    texts = _split_names(config.text_fields, first)
    choices = _split_names(config.choice_fields, first)
    if len(texts) == len(free) == 1 and not labelled:
        texts = tuple(free)  # whatever the training file called it
    take(texts, TEXT)
    take(choices, CHOICES)
    # A separator at the end of each line makes a column without a name or a value.
    for name in [name for name in free if name.isdecimal() and not any(map(str, free[name]))]:
        del free[name]

    label = None
    if labelled:
        label = config.label_field or _infer_label(first, free, task)
        take([label], LABEL)
    else:
        usual = [config.label_field] if config.label_field else _LABEL_NAMES[task].split()
        take([name for name in usual if find_key(first.fields, name)], LABEL)
    if task == "choice" and not choices:
        choices = _infer_choices(first, free)
        take(choices, CHOICES)
    texts = texts or _infer_texts(first, free, task)

    if task == "span" and len(texts) != 2:
        raise UserError(f"span reads a question and a context, and {TEXT} names {listed(texts)}.")
    if task == "tag" and len(texts) > 1:
        raise UserError(f"tag reads one field of words, and {TEXT} names {listed(texts)}.")
    if task in ("classify", "regress") and len(texts) > 2:
        raise UserError(f"{task} reads a text or a pair, and {TEXT} names {listed(texts)}.")
    if label and find_key(texts, label):
        raise UserError(f"{TEXT} and {LABEL} are both '{label}'; name two fields.")
    return Columns(texts, choices, label)


def with_trained_fields(first: ParsedRecord, config: TaskConfig, trained: TaskConfig) -> TaskConfig:
    """With the training file's field names, where none is given and this file has those."""
    present = {*first.fields, *(name for name, _ in _leaves(first.fields))}
    changes = {}
    for key in ("text_fields", "choice_fields", "label_field"):
        value = getattr(trained, key)
        names = [value] if isinstance(value, str) else value or ()
        if not getattr(config, key) and all(find_key(present, name) for name in names):
            changes[key] = value
    return config.replace(**changes)


def _infer_label(first: ParsedRecord, free: Values, task: str) -> str:
    names = [name for name in first.fields if name in free or isinstance(first.fields[name], dict)]
    usual = _LABEL_NAMES[task].split()
    found = [key for name in usual if (key := find_key(names, name))]
    if found and found[0].lower() == usual[0]:
        return found[0]
    if all(name.isdecimal() for name in first.fields):  # no header
        if task in ("seq2seq", "complete"):
            found = names[-1:] if len(first.fields) == 2 else []
        else:
            found = [n for n in names if n in free and (_are_numbers(free[n]) or _are_words(free[n]))]
    if len(found) != 1:
        raise _unclear(first, "is the label", f"Name it with {LABEL}")
    return found[0]


def _infer_choices(first: ParsedRecord, free: Values) -> tuple[str, ...]:
    groups = collections.defaultdict(list)
    for name in free:
        if name.lower() in _CHOICE_LISTS:
            groups[name].append(name)
        elif (match := CHOICE_FIELD.fullmatch(name)) and not name.isdecimal():
            groups[match[1].lower()].append(name)
    if len(groups) != 1:
        raise _unclear(first, "are the choices", f"Name them, or the field that lists them: {CHOICES}=a,b")
    return tuple(sorted(*groups.values(), key=str.lower))


def _infer_texts(first: ParsedRecord, free: Values, task: str) -> tuple[str, ...]:
    if task == "span":
        question, context = find_key(free, "question"), find_key(free, "context")
        if not (question and context):
            raise _unclear(first, "are the question and the context", f"Name them in that order: {TEXT} a,b")
        return question, context
    names = [name for name in free if not _ID_NAME.fullmatch(name)]
    if task == "tag":
        names = [key for name in ("tokens", "words") if (key := find_key(names, name))] or names
    if len(names) > 1:
        names = [n for n in names if any(isinstance(x, str) for x in free[n]) and not _are_numbers(free[n])]
    if len(names) == 1:
        return (names[0],)
    if task == "tag":
        raise _unclear(first, "is the text", f"Name it with {TEXT}")
    if len(names) != 2 or not _is_pair(names[0], names[1], free):
        raise _unclear(first, "is the text", f"Name it with {TEXT}, or a pair with {TEXT} a,b")
    return tuple(sorted(names, key=lambda name: name.lower() not in _FIRST_OF_A_PAIR))


def _is_pair(a: str, b: str, free: Values) -> bool:
    """A second column may be a comment that gives the label away. Only names or adjacency show a pair."""
    if a.isdecimal() and b.isdecimal():
        return int(a) + 1 == int(b) and _are_words(free[a]) == _are_words(free[b])
    return bool(_PAIR_NAMES.fullmatch(" ".join(sorted(name.strip().lower() for name in (a, b)))))


def _are_numbers(column: list[Any]) -> bool:
    """Most of them, since a bad value is best reported at its own line."""
    return 2 * sum(parse_number(str(value)) is not None for value in column) > len(column)


def _are_words(column: list[Any]) -> bool:
    """As labels, ids and addresses are. Other scripts may write whole sentences without a space."""
    return all(str(value).isascii() and " " not in str(value).strip() for value in column)


def _leaves(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", each) for inner, each in value.items())
        else:
            yield name, value


def _split_names(names: Iterable[str], first: ParsedRecord) -> tuple[str, ...]:
    """`--text-field a,b` names two, unless one is called so."""
    parts = ([name] if find_key(first.fields, name) else name.split(",") for name in names)
    return tuple(part.strip() for each in parts for part in each)


def _unclear(first: ParsedRecord, what: str, fix: str) -> UserError:
    names = [name for name, _ in _leaves(first.fields)]
    if names[:1] == ["1"]:
        fix += ". The columns have numbers, as no header was found; see finetune.header"
    return UserError(f"{first.where}: cannot tell which of {listed(names)} {what}. {fix}.")
