"""Which fields of a file hold the text, the choices and the label."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llm.config.finetune import FinetuneConfig
from llm.errors import UserError
from llm.evaluation.task import OPTION_FIELD
from llm.finetune.labels import number
from llm.readers.fields import find_key, listed, lookup
from llm.readers.inputs import Entry

TEXT, CHOICES, LABEL = "--text-field", "finetune.choice_fields", "--label-field"
_WRITTEN = "target completion output response answer summary tgt label"
_LABELS = {  # the first wins over the others
    "classify": "label labels gold_label class category sentiment target rating score",
    "regress": "label labels score similarity rating target",
    "choice": "label labels answer answerkey target",
    "tag": "tags ner_tags labels label",
    "span": "answers answer",
    "seq2seq": _WRITTEN,
    "complete": _WRITTEN,
}
_ID = re.compile(r"(?i:|#|idx|ind|index|unnamed.*|(.*[_. -]|g?u{0,2}|q)id\d?)|.*[a-z]I[Dd]")
_CHOICE_LISTS = ("choices", "options", "endings", "choices.text")
_PAIR = re.compile(  # two names, sorted
    r"(.*)[1a] \1[2b]|hypothesis premise|input instruction|context instruction"
    r"|(answer|article|context|document|paragraph|passage|premise) (query|question)|question (sentence|text)"
)
_FIRST_OF_A_PAIR = ("premise", "sentence1", "question1", "text1", "text_a", "instruction")


class Columns(NamedTuple):
    texts: tuple[str, ...]
    choices: tuple[str, ...]
    label: str | None


def choose(sample: Sequence[Entry], config: FinetuneConfig, labelled: bool) -> Columns:
    """Those that `config` names, and for the rest those that the first records leave no doubt about."""
    first, task = sample[0], config.task
    if not first.named:
        text, *label = first.fields
        if labelled and not label:
            raise UserError(
                f"{first.where}: there is no label. A file with fields needs a name like .csv, .tsv or "
                ".jsonl; the lines of plain text need a file of targets, and CoNLL's words a column of tags."
            )
        return Columns((text,), (), label[0] if labelled else None)

    values = collections.defaultdict(list)
    for entry in sample:
        for name, value in _leaves(entry.fields):
            values[name].append(value)
    texts, choices = _split(config.text_fields, first), _split(config.choice_fields, first)
    if len(texts) == len(values) == 1 and not labelled:
        texts = tuple(values)  # whatever the training file called it
    taken = {lookup(first.fields, name, first.where, TEXT)[0] for name in texts}
    taken |= {lookup(first.fields, name, first.where, CHOICES)[0] for name in choices}
    # A separator at the end of each line makes a column without a name or a value.
    blank = {name for name, column in values.items() if name.isdecimal() and not any(map(str, column))}
    free = {name: column for name, column in values.items() if name not in taken | blank}

    if labelled:
        chosen = config.label_field or _label(first, free, task)
        taken.add(lookup(first.fields, chosen, first.where, LABEL)[0])
    else:
        names = [config.label_field] if config.label_field else _LABELS[task].split()
        chosen, taken = None, taken | {find_key(first.fields, name) or "" for name in names}
    free = {n: column for n, column in free.items() if not {n, n.partition(".")[0]} & taken}
    if task == "choice" and not choices:
        choices = _choices(first, free)
        free = {name: column for name, column in free.items() if name not in choices}
    texts = texts or _texts(first, free, task)
    if task == "span" and len(texts) != 2:
        raise UserError(f"span reads a question and a context, and {TEXT} names {listed(texts)}.")
    if len(texts) > {"tag": 1, "classify": 2, "regress": 2}.get(task, len(texts)):
        wanted = "one field of words" if task == "tag" else "a text or a pair"
        raise UserError(f"{task} reads {wanted}, and {TEXT} names {listed(texts)}.")
    if chosen and find_key(texts, chosen):
        raise UserError(f"{TEXT} and {LABEL} are both '{chosen}'; name two fields.")
    return Columns(texts, choices, chosen)


def remembered(first: Entry, config: FinetuneConfig, like: FinetuneConfig) -> FinetuneConfig:
    """With the names of the training file's fields, where none is given and this file has those."""
    present = {*first.fields, *(name for name, _ in _leaves(first.fields))}
    changes = {}
    for key in ("text_fields", "choice_fields", "label_field"):
        names = [known] if isinstance(known := getattr(like, key), str) else known or ()
        if not getattr(config, key) and all(find_key(present, name) for name in names):
            changes[key] = known
    return config.replace(**changes)


def _leaves(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", each) for inner, each in value.items())
        else:
            yield name, value


def _split(names: Iterable[str], first: Entry) -> tuple[str, ...]:
    """`--text-field a,b` names two, unless one is called so."""
    parts = ([name] if find_key(first.fields, name) else name.split(",") for name in names)
    return tuple(part.strip() for each in parts for part in each)


def _unclear(first: Entry, what: str, fix: str) -> UserError:
    names = [name for name, _ in _leaves(first.fields)]
    if names[:1] == ["1"]:
        fix += ". The columns have numbers, as no header was found; see finetune.header"
    return UserError(f"{first.where}: cannot tell which of {listed(names)} {what}. {fix}.")


def _label(first: Entry, free: Mapping[str, list[Any]], task: str) -> str:
    names = [name for name in first.fields if name in free or isinstance(first.fields[name], dict)]
    usual = _LABELS[task].split()
    found = [key for name in usual if (key := find_key(names, name))]
    if found and found[0].lower() == usual[0]:
        return found[0]
    if all(name.isdecimal() for name in first.fields):  # no header
        if task in ("seq2seq", "complete"):
            found = names[-1:] if len(first.fields) == 2 else []
        else:
            found = [name for name in names if _are_numbers(free[name]) or _are_words(free[name])]
    if len(found) != 1:
        raise _unclear(first, "is the label", f"Name it with {LABEL}")
    return found[0]


def _are_numbers(column: list[Any]) -> bool:
    """Most, since a bad value is best reported at its own line."""
    return 2 * sum(number(str(value)) is not None for value in column) > len(column)


def _are_words(column: list[Any]) -> bool:
    """As labels, ids and addresses are. Other scripts may write whole sentences without a space."""
    return all(str(value).isascii() and " " not in str(value).strip() for value in column)


def _choices(first: Entry, free: Mapping[str, list[Any]]) -> tuple[str, ...]:
    families = collections.defaultdict(list)
    for name in free:
        if name.lower() in _CHOICE_LISTS:
            families[name].append(name)
        elif (match := OPTION_FIELD.fullmatch(name)) and not name.isdecimal():
            families[match[1].lower()].append(name)
    if len(families) != 1:
        raise _unclear(first, "are the choices", f"Name them, or the field that lists them: {CHOICES}=a,b")
    return tuple(sorted(*families.values(), key=str.lower))


def _texts(first: Entry, free: Mapping[str, list[Any]], task: str) -> tuple[str, ...]:
    if task == "span":
        question, context = (find_key(free, name) for name in ("question", "context"))
        if not (question and context):
            raise _unclear(first, "are the question and the context", f"Name them in that order: {TEXT} a,b")
        return question, context
    names = [name for name in free if not _ID.fullmatch(name)]
    if task == "tag":
        names = [key for name in ("tokens", "words") if (key := find_key(names, name))] or names
    if len(names) > 1:
        names = [n for n in names if any(isinstance(x, str) for x in free[n]) and not _are_numbers(free[n])]
    if len(names) == 1:
        return (names[0],)
    if task == "tag":
        raise _unclear(first, "is the text", f"Name it with {TEXT}")
    # A second column may be a comment, which can give the label away. Only names or places show a pair.
    if all(map(str.isdecimal, names)) and len(names) == 2:
        is_pair = int(names[0]) + 1 == int(names[1]) and _are_words(free[names[0]]) == _are_words(
            free[names[1]]
        )
    else:
        is_pair = len(names) == 2 and bool(
            _PAIR.fullmatch(" ".join(sorted(x.strip().lower() for x in names)))
        )
    if not is_pair:
        raise _unclear(first, "is the text", f"Name it with {TEXT}, or a pair with {TEXT} a,b")
    return tuple(sorted(names, key=lambda name: name.lower() not in _FIRST_OF_A_PAIR))
