"""Labels as files spell them, and the head's outputs that they stand for.

Entities in a sentence's tags, read as conlleval reads them: BIO, IOB1, IOBES or BILOU.
"""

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
_WHOLE = re.compile(r"-?\d{1,15}", re.ASCII)
_MISSING = ("", "-1", "-", "nan")  # GLUE's test sets have -1, and SNLI has -
_TRUTH = {"false": 0, "true": 1}

_TAG = re.compile(r"([BIESLU])-(.+)", re.IGNORECASE)


def number(text: str) -> float | None:
    text = text.strip().replace("\u2212", "-")
    text = text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def spelled(value: Any) -> str:
    """One spelling for 1, 1.0, "1" and " 1.0"."""
    text = "" if value is None else str(value).strip()
    if (found := number(text)) is not None and abs(found) < 1e15:
        return str(int(found)) if found.is_integer() else str(found)
    return text.lower() if text.lower() in _TRUTH else text


def folded(value: Any) -> str:
    return spelled(value).casefold()


def whole(label: str) -> int | None:
    return int(label) if _WHOLE.fullmatch(label) else None


class Mapped:
    """Applies `finetune.label_map`."""

    def __init__(self, table: Mapping[str, str | None]) -> None:
        names = {spelled(name).casefold(): spelled(name) for name in table.values() if name is not None}
        self._complete, self._keys = bool(names), list(table)
        self._table: dict[str, str | None] = {key: name for key, name in names.items() if number(key) is None}
        self._table |= {spelled(key).casefold(): name and spelled(name) for key, name in table.items()}

    def __call__(self, value: Any, where: str, minus_one: bool = False) -> str | None:
        """None if the example is to be left out. With `minus_one`, that is a value like any other."""
        if isinstance(value, list | dict):
            raise UserError(f"{where}: the label is a {type(value).__name__}. Give one; see --label-field.")
        label = spelled(value)
        if (key := label.casefold()) in self._table:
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


class Outputs:
    """Finds a label among a head's: by its name in any letter case, or else by its number."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._places = {spelled(name).casefold(): n for n, name in enumerate(names)}
        if not any(whole(name) not in (None, n) for name, n in self._places.items()):
            numbered = {str(n): n for n in range(len(names))} | (_TRUTH if len(names) == 2 else {})
            self._places = numbered | self._places

    def find(self, label: str) -> int | None:
        return self._places.get(label.casefold())

    def index(self, label: str, where: str) -> int:
        if (found := self.find(label)) is None:
            raise UserError(
                f"{where}: the label {label!r:.60} is not one of the model's, {listed(self.names)}. Mend it, "
                "map it with finetune.label_map, or name all the labels with finetune.labels."
            )
        return found


def classes(labels: Iterable[tuple[str, str]], order: Iterable[str | None] = ()) -> tuple[str, ...]:
    """A head's labels, for these that each come with where they are. Names that are in `order` keep that."""
    counts, places = collections.Counter[str](), dict[str, str]()
    for label, where in labels:
        counts[label] += 1
        places.setdefault(label, where)
    if fraction := next((label for label in counts if "." in label and number(label) is not None), None):
        raise UserError(
            f"{places[fraction]}: the label {fraction} is no class. Use --task regress or finetune.label_map."
        )
    numbers = {whole(label) for label in counts}
    if None not in numbers:
        return _numbered(sorted(n or 0 for n in numbers), places)
    # The commonest spelling of each comes last, and stays.
    names = {label.casefold(): label for label in sorted(counts, key=lambda label: (counts[label], label))}
    if 2 * sum(n for label, n in counts.items() if whole(label) is not None) > counts.total():
        odd = next(label for label in counts if whole(label) is None)
        raise UserError(
            f"{places[odd]}: the label {odd!r:.60} is among numbers. Mend it, or see finetune.label_map."
        )
    ordered = {name.casefold(): name for name in map(spelled, filter(None, order))}
    return tuple((ordered | {key: names[key] for key in sorted(names) if key not in ordered}).values())


def _numbered(numbers: list[int], places: Mapping[str, str]) -> tuple[str, ...]:
    odd = numbers[0] if numbers[0] < 0 else numbers[-1]
    if not 0 <= odd < 100 + 10 * len(numbers):
        raise UserError(
            f"{places[str(odd)]}: a whole number is the place of a head's output, and {odd} is far from the "
            "others or below 0. If the numbers are names, list them in finetune.labels."
        )
    if unused := sorted(set(range(odd)) - set(numbers)):
        log.warning(f"Whole numbers index the head from 0, and no example has {listed(map(str, unused))}.")
    return tuple(map(str, range(odd + 1)))


class Entity(NamedTuple):
    type: str
    start: int
    end: int
    """The word after its last."""


def _parts(tag: str) -> tuple[str, str]:
    return (match[1].upper(), match[2]) if (match := _TAG.fullmatch(tag)) else ("O", "")


def marks_entities(tags: Iterable[str]) -> bool:
    """As against parts of speech, say."""
    return any(map(_TAG.fullmatch, tags))


def entities(tags: Sequence[str]) -> list[Entity]:
    found: list[Entity] = []
    open_type = ""
    for place, (role, kind) in enumerate(map(_parts, tags)):
        if role in "IEL" and kind == open_type:
            found[-1] = found[-1]._replace(end=place + 1)
        elif kind:
            found.append(Entity(kind, place, place + 1))
        open_type = kind if role in "BI" else ""
    return found


def as_bio(tags: Sequence[str]) -> list[str]:
    """IOB1 starts an entity with B only right after another of its type."""
    starts = {entity.start for entity in entities(tags)}
    return [f"B{tag[1:]}" if n in starts and tag[0] in "Ii" else tag for n, tag in enumerate(tags)]


def inventory(tags: Iterable[str]) -> tuple[str, ...]:
    """O first, then by type, each with both B and I."""
    names = {tag.casefold(): tag for tag in tags}
    for kind in {_parts(tag)[1] for tag in names.values()} - {""}:
        names = {f"{role}-{kind}".casefold(): f"{role}-{kind}" for role in "BI"} | names
    return tuple(sorted(({"o": "O"} | names).values(), key=lambda tag: (tag != "O", _parts(tag)[1], tag)))
