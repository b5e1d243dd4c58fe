"""Text with `{field}` in it. Nothing is evaluated, and what a field holds is never read for more.

Multiple-choice labels: the one way in which a file's labels name the right choice. No JAX.

Task files. No JAX.
"""

import json
import logging
import re
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic

from llm import storage
from llm.config import loader
from llm.config.data import SpecialTokenMode
from llm.config.finetune import LabelFormat
from llm.config.schema import Config, Count, CountOrZero, Texts
from llm.errors import UserError, expand_home, nearest
from llm.readers.fields import find_key, listed
from llm.readers.inputs import Entry
from llm.tokenizer import prompts

log = logging.getLogger(__name__)


_FIELD = re.compile(r"\{(\w[\w .-]*)\}")
OPTION_FIELD = re.compile(
    r"(choice|option|ending|sol|solution|answer|alternative|)[_ ]?(\d|[a-h])", re.IGNORECASE
)
"""The usual names of a field that holds one choice."""

_OTHER_BASE = {"from_0": "from_1", "from_1": "from_0"}
_FEW = 20  # labels; among so many numbers from 0, a 0 is all but certain

Format = Literal["lambada", "wikitext", "piqa", "hellaswag", "copa", "multirc", "record", "wic", "wsc"]
Metric = Literal["accuracy", "exact_match", "f1", "bleu", "bleu_zh", "rouge"]

_TEXTS = ("description", "prompt", "answer", "demo_answer", "delimiter", "separator", "neutral", "extract")
_PARTS = re.compile(r"\{\{|\}\}|" + _FIELD.pattern)


def checked(template: Any) -> Any:
    if isinstance(template, dict):
        raise ValueError('YAML reads text that starts with { as a mapping; put it in quotes: "{field}"')
    if isinstance(template, str) and re.search("[{}]", _PARTS.sub("", template)):
        raise ValueError("only a field's name can stand in braces; for a brace itself, write {{ or }}")
    return template


def names(template: str) -> list[str]:
    return [name for name in _PARTS.findall(template) if name]


def fill(template: str, entry: Entry, parse: bool = False) -> str:
    """With `parse`, a special token in a field is that token, as one in the template is."""
    parts: list[str] = []
    end = 0
    for match in _PARTS.finditer(template):
        parts.append(prompts.fixed(template[end : match.start()]))
        parts.append(text(entry, match[1]) if match[1] else prompts.fixed(match[0][0]))
        end = match.end()
    filled = prompts.join(*parts, prompts.fixed(template[end:]))
    return prompts.fixed(filled) if parse else filled


def expand(templates: Sequence[str], entry: Entry, parse: bool = False) -> list[str]:
    """As `fill`, but a placeholder that stands alone gives every item of a list."""
    found = []
    for template in templates:
        if (alone := _FIELD.fullmatch(template)) and isinstance(items := value(entry, alone[1]), list):
            found += [_as_text(item, alone[1], entry.where) for item in items]
        else:
            found.append(fill(template, entry))
    return [prompts.fixed(each) for each in found] if parse else found


def has(entry: Entry, name: str) -> bool:
    return find_key(entry.fields, name) is not None


def value(entry: Entry, name: str) -> Any:
    """A dot reaches into a nested object. Letter case does not count."""
    found, rest = entry.fields, name
    while (key := find_key(found, rest)) is None:
        first, _, rest = rest.partition(".")
        if (key := find_key(found, first)) is None or not isinstance(found[key], Mapping):
            raise UserError(
                f"{entry.where}: the task reads the field '{name}', which is not among {listed(found)}. "
                "Check that the file is this task's, or name its fields: prompt='{FIELD}' answer='{FIELD}'."
            )
        found = found[key]
    return found[key].tolist() if hasattr(found[key], "tolist") else found[key]


def text(entry: Entry, name: str) -> str:
    return _as_text(value(entry, name), name, entry.where)


def _as_text(item: Any, name: str, where: str) -> str:
    if isinstance(item, int | float):
        return str(item).lower()
    try:
        if isinstance(item, bytes | str):
            return (item if isinstance(item, bytes) else item.encode()).decode()
    except UnicodeError:
        raise UserError(f"{where}: '{name}' is not valid Unicode; give it in UTF-8.") from None
    kind = "nothing" if item is None else "a list" if isinstance(item, list) else "an object"
    raise UserError(f"{where}: '{name}' holds {kind}, where the task needs text.")


FORMATS: Mapping[LabelFormat, str] = {
    "from_0": "a number from 0",
    "from_1": "a number from 1",
    "letter": "a letter",
    "text": "a choice's text",
    "field": "the name of a choice's field",
}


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


Template = Annotated[str, pydantic.BeforeValidator(checked)]


class Task(Config):
    paths = ("data", "target", "demos", "demo_target")
    names = ("choices", "labels", "stop")
    only = {  # noqa: RUF012
        "likelihood": ("window", "stride"),
        "choice": ("choices", "labels", "label_format", "normalize", "neutral"),
        "generation": ("metrics", "stop", "max_tokens", "beams", "length_penalty", "extract"),
    }

    kind: Literal["likelihood", "choice", "generation"]
    data: Texts = ()
    target: Texts = ()
    """Files with the answer to each line of `data`."""
    demos: Texts = ()
    demo_target: Texts = ()
    encoding: str = "utf-8"
    special_tokens: SpecialTokenMode = None
    """Whether one in a field stays text or is that token. One in the task's own text is always the token."""
    format: Format | None = None
    """A data set whose records need more than placeholders can do."""
    shots: CountOrZero = 0
    limit: Count | None = None
    seed: CountOrZero = 0

    description: str = ""
    prompt: Template = ""
    answer: Template
    demo_answer: Template | None = None
    """What a demonstration shows in place of its answer."""
    delimiter: str = " "
    """Between a prompt and its answer."""
    separator: str = "\n\n"
    """After the description, and after each demonstration."""

    window: Count | None = None
    stride: Count | None = None

    choices: tuple[Template, ...] = ()
    labels: tuple[Template, ...] = ()
    """What `answer` holds for each of the choices."""
    label_format: LabelFormat | None = None
    """How `answer` names a choice. Unset: in the one way that fits the whole file."""
    normalize: Literal["none", "token", "character", "unconditional"] = "token"
    neutral: str = "Answer:"
    """The prompt after which `unconditional` scores each choice once more."""

    metrics: Annotated[tuple[Metric, ...], pydantic.Field(min_length=1)] = ("exact_match", "f1")
    stop: Texts = ("\n",)
    max_tokens: Count | None = None
    beams: Count = 1
    length_penalty: float = 0.6
    extract: str | None = None
    """A regular expression. Its last match in the output is the answer, or that match's first group."""

    @property
    def documents(self) -> bool:
        """Whether each answer is a whole text, scored in windows."""
        return self.kind == "likelihood" and not self.prompt

    @property
    def parses(self) -> bool:
        return self.special_tokens == "parse"

    @pydantic.field_validator("extract")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "choice" and not self.choices:
            raise ValueError('kind choice needs choices, such as [no, yes] or ["{endings}"]')
        if self.kind == "generation" and not self.prompt:
            raise ValueError("kind generation needs a prompt")
        if "" in self.stop:
            raise ValueError("a stop string cannot be empty")
        if self.documents and (self.shots or self.description):
            raise ValueError("a task without a prompt scores whole texts, and takes no shots or description")
        if not self.documents and (self.window or self.stride):
            raise ValueError("window and stride are for whole texts, as the task perplexity scores them")
        if self.window and self.stride and self.stride > self.window:
            raise ValueError(f"the stride ({self.stride}) cannot be over the window ({self.window})")
        if self.demos and not self.shots:
            raise ValueError("demos are given, but shots is 0; say how many go in each prompt")
        if self.demo_target and not self.demos:
            raise ValueError("demo_target goes with demos")
        return self


def bundled_tasks() -> list[str]:
    return sorted(path.stem for path in (loader.BUNDLED / "tasks").glob("*.yaml"))


def load_task(name: str, overrides: Sequence[str] = (), **given: object) -> Task:
    """A bundled name or a path. Of `given`, the keys that are not None replace the file's."""
    if name in (bundled := bundled_tasks()):
        name = f"tasks/{name}"
    elif not storage.is_file(Path(expand_home(name))):
        raise UserError(
            f"'{name}' is neither a task file nor a bundled task. Did you mean '{nearest(name, bundled)}'? "
            f"The bundled ones: {', '.join(bundled)}."
        )
    # As overrides, so that a file is checked together with them: it may name demos and leave shots open.
    flags = [f"{key}={_quoted(value)}" for key, value in given.items() if value is not None]
    try:
        return loader.load(Task, name, [*flags, *map(_text_as_typed, overrides)])
    except UserError as error:
        raise UserError(str(error).replace(": recipe: ", ": ")) from None


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _text_as_typed(override: str) -> str:
    """Prompts are full of what YAML would read as syntax."""
    key, equals, text = override.partition("=")
    if not equals or key not in _TEXTS or text == "null":
        return override
    return f"{key}={_quoted(text if key == 'extract' else text.replace(chr(92) + 'n', chr(10)))}"
