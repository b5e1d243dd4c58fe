"""Labels as files spell them, the head's outputs that they stand for, and entities in BIO tags."""

import collections
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from llm.errors import UserError
from llm.readers.fields import listed

log = logging.getLogger(__name__)


_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # 1,234 may be either
_INTEGER = re.compile(r"-?\d{1,15}", re.ASCII)
_MISSING = ("", "-1", "-", "nan")  # GLUE's test sets have -1, and SNLI has -
_TRUTH = {"false": 0, "true": 1}

_TAG = re.compile(r"([BIESLU])-(.+)", re.IGNORECASE)


def parse_number(text: str) -> float | None:
    """A number in a data file. Unlike one in a recipe, it may have a decimal comma, and "2B" is a name."""
    text = text.strip().replace("\u2212", "-")
    text = text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def normalize_label(value: Any) -> str:
    """Normalises a label, so that 1, 1.0, "1" and " 1.0" are one."""
    text = "" if value is None else str(value).strip()
    number = parse_number(text)
    if number is not None and abs(number) < 1e15:
        return str(int(number)) if number.is_integer() else str(number)
    return text.lower() if text.lower() in _TRUTH else text


def label_key(value: Any) -> str:
    return normalize_label(value).casefold()


def parse_index(label: str) -> int | None:
    return int(label) if _INTEGER.fullmatch(label) else None


class LabelMap:
    """Applies `finetune.label_map`."""

    def __init__(self, table: Mapping[str, str | None]) -> None:
        names = {label_key(name): normalize_label(name) for name in table.values() if name is not None}
        self._complete = bool(names)  # a map that only drops labels lets the others pass
        self._keys = list(table)
        self._table: dict[str, str | None] = {
            key: name for key, name in names.items() if parse_number(key) is None
        }
        self._table |= {label_key(key): name and normalize_label(name) for key, name in table.items()}

    def __call__(self, value: Any, where: str, minus_one: bool = False) -> str | None:
        """None if the example is to be left out. With `minus_one`, that is a value like any other."""
        if isinstance(value, list | dict):
            raise UserError(f"{where}: the label is a {type(value).__name__}. Give one; see --label-field.")
        label = normalize_label(value)
        key = label.casefold()
        if key in self._table:
            return self._table[key]
        if key in _MISSING and not (minus_one and key == "-1"):
            raise UserError(
                f"{where}: the label is missing ({label!r}). To leave such examples out, set "
                f"finetune.label_map=\"{{'{label}': null}}\"; if it is a class, give each class a name there."
            )
        if self._complete:
            raise UserError(
                f"{where}: finetune.label_map has {listed(self._keys)}, and not {label!r:.60}. Add it."
            )
        return label


class LabelIndex:
    """Finds a label among a head's: by its name in any letter case, or else by its number."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._indices = {label_key(name): n for n, name in enumerate(names)}
        if not any(parse_index(name) not in (None, n) for name, n in self._indices.items()):
            numbered = {str(n): n for n in range(len(names))} | (_TRUTH if len(names) == 2 else {})
            self._indices = numbered | self._indices

    def find(self, label: str) -> int | None:
        return self._indices.get(label.casefold())

    def index(self, label: str, where: str) -> int:
        found = self.find(label)
        if found is None:
            raise UserError(
                f"{where}: the label {label!r:.60} is not one of the model's, {listed(self.names)}. Mend it, "
                "map it with finetune.label_map, or name all the labels with finetune.labels."
            )
        return found


def class_names(labels: Iterable[tuple[str, str]], order: Iterable[str | None] = ()) -> tuple[str, ...]:
    """A new head's labels, from each example's label and where it is. Those in `order` come first."""
    counts: collections.Counter[str] = collections.Counter()
    where_of: dict[str, str] = {}
    for label, where in labels:
        counts[label] += 1
        where_of.setdefault(label, where)
    fraction = next((label for label in counts if "." in label and parse_number(label) is not None), None)
    if fraction:
        raise UserError(
            f"{where_of[fraction]}: the label {fraction} is no class. Use --task regress or "
            "finetune.label_map."
        )
    numbers = {parse_index(label) for label in counts}
    if None not in numbers:
        return _numbered(sorted(n or 0 for n in numbers), where_of)
    # The commonest spelling of each comes last, and stays.
    names = {label.casefold(): label for label in sorted(counts, key=lambda label: (counts[label], label))}
    if 2 * sum(n for label, n in counts.items() if parse_index(label) is not None) > counts.total():
        odd = next(label for label in counts if parse_index(label) is None)
        raise UserError(
            f"{where_of[odd]}: the label {odd!r:.60} is among numbers. Mend it, or see finetune.label_map."
        )
    ordered = {name.casefold(): name for name in map(normalize_label, filter(None, order))}
    return tuple((ordered | {key: names[key] for key in sorted(names) if key not in ordered}).values())


def _numbered(numbers: list[int], where_of: Mapping[str, str]) -> tuple[str, ...]:
    odd = numbers[0] if numbers[0] < 0 else numbers[-1]
    if not 0 <= odd < 100 + 10 * len(numbers):
        raise UserError(
            f"{where_of[str(odd)]}: a whole number is the index of a head's output, and {odd} is far from "
            "the others or below 0. If the numbers are names, list them in finetune.labels."
        )
    if unused := sorted(set(range(odd)) - set(numbers)):
        log.warning(f"Whole numbers index the head from 0, and no example has {listed(map(str, unused))}.")
    return tuple(map(str, range(odd + 1)))


class Entity(NamedTuple):
    type: str
    start: int
    end: int
    """The word after its last."""


def _split_tag(tag: str) -> tuple[str, str]:
    match = _TAG.fullmatch(tag)
    return (match[1].upper(), match[2]) if match else ("O", "")


def marks_entities(tags: Iterable[str]) -> bool:
    """Whether these are entity tags, and not parts of speech, say."""
    return any(map(_TAG.fullmatch, tags))


def entities(tags: Sequence[str]) -> list[Entity]:
    """As conlleval reads them, in BIO, IOB1, IOBES or BILOU."""
    found: list[Entity] = []
    open_type = ""
    for index, (role, kind) in enumerate(map(_split_tag, tags)):
        if role in "IEL" and kind == open_type:
            found[-1] = found[-1]._replace(end=index + 1)
        elif kind:
            found.append(Entity(kind, index, index + 1))
        open_type = kind if role in "BI" else ""
    return found


def as_bio(tags: Sequence[str]) -> list[str]:
    """From IOB1, which starts an entity with B only right after another of its type."""
    starts = {entity.start for entity in entities(tags)}
    return [f"B{tag[1:]}" if n in starts and tag[0] in "Ii" else tag for n, tag in enumerate(tags)]


def bio_tag_set(tags: Iterable[str]) -> tuple[str, ...]:
    """O first, then by type, each with both B and I."""
    names = {tag.casefold(): tag for tag in tags}
    for kind in {_split_tag(tag)[1] for tag in names.values()} - {""}:
        names = {f"{role}-{kind}".casefold(): f"{role}-{kind}" for role in "BI"} | names
    return tuple(sorted(({"o": "O"} | names).values(), key=lambda tag: (tag != "O", _split_tag(tag)[1], tag)))
