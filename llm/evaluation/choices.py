"""Multiple-choice labels: the one way in which a file's labels name the right choice. No JAX."""

import logging
import re
import string
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from llm.errors import UserError
from llm.readers.fields import listed

log = logging.getLogger(__name__)

LabelFormat = Literal["from_0", "from_1", "letter", "text", "field"]

FORMATS: Mapping[LabelFormat, str] = {
    "from_0": "a number from 0",
    "from_1": "a number from 1",
    "letter": "a letter",
    "text": "a choice's text",
    "field": "the name of a choice's field",
}
OPTION_FIELD = re.compile(
    r"(choice|option|ending|sol|solution|answer|alternative|)[_ ]?(\d|[a-h])", re.IGNORECASE
)
"""The usual names of a field that holds one choice."""

_OTHER_BASE = {"from_0": "from_1", "from_1": "from_0"}
_FEW = 20  # labels; among so many numbers from 0, a 0 is all but certain


class Question(NamedTuple):
    labels: Sequence[str]
    """Each of them is right."""
    choices: Sequence[str]
    where: str
    fields: Sequence[str] = ()
    """The name of each choice's field, if each has its own."""

    def indices(self, form: LabelFormat) -> list[int]:
        """The right choices, if the labels are read in this way."""
        count = len(self.choices)
        names = {
            "from_0": map(str, range(count)),
            "from_1": map(str, range(1, count + 1)),
            "letter": string.ascii_lowercase[:count],
            "text": self.choices,
            "field": self.fields[:count],
        }
        exact = [_bare(name) for name in names[form]]
        folded = [name.casefold() for name in exact]
        found = set()
        for label in map(_bare, self.labels):
            if label in exact:
                found.add(exact.index(label))
            elif label.casefold() in folded:
                found.add(folded.index(label.casefold()))
        return sorted(found)


def _bare(text: str) -> str:
    """A spreadsheet saves 1 as 1.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", text.strip())


def label_format(
    questions: Sequence[Question],
    option: str,
    allowed: Sequence[LabelFormat] = tuple(FORMATS),
    known: LabelFormat | None = None,
) -> LabelFormat:
    """The one of `allowed` that fits every label. `option` is the key with which the user can name it.

    `known` is that of the file that these go with. It holds if it fits, and numbers never change their base.
    """
    if known and known in allowed and all(each.indices(known) for each in questions):
        return known
    read = {form: [each.indices(form) for each in questions] for form in allowed}
    fitting = [form for form in allowed if all(read[form])]
    if not fitting:
        best = max(allowed, key=lambda form: sum(map(bool, read[form])))
        odd = questions[read[best].index([])]
        tried = [best] if any(read[best]) else allowed
        raise UserError(
            f"{odd.where}: the label {odd.labels[0][:60]!r} is not among the {len(odd.choices)} choices, "
            f"{listed(odd.choices)}, as {' or '.join(FORMATS[form] for form in tried)}. All labels are read "
            f"in one way, which {option} can name. Mend this one, or give a split that has its labels."
        )
    if known and fitting == [_OTHER_BASE.get(known)]:
        odd = next(each for each in questions if not each.indices(known))
        raise UserError(
            f"{odd.where}: the label {odd.labels[0]!r} is not {FORMATS[known]}, as the labels of the other "
            f"file are. Mend it, or if all are numbered in the other way, set {option}={fitting[0]}."
        )
    if fitting[:2] == ["from_0", "from_1"] and len(questions) < _FEW:
        fitting.remove("from_1")
    first, *others = fitting
    for other in others:
        for question, one, another in zip(questions, read[first], read[other], strict=True):
            if one != another:
                raise UserError(
                    f"{question.where}: the label {question.labels[0][:60]!r} could be {FORMATS[first]} or "
                    f"{FORMATS[other]}, and so could all the others. Say which: {option}={first} or "
                    f"{option}={other}."
                )
    if first == "from_1" and len(allowed) > 1:
        log.info(f"{questions[0].where}: the labels are read as numbers from 1.")
    return first
