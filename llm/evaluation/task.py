"""Task files. No JAX."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic

from llm import schema, storage
from llm.errors import UserError, expand_home, nearest
from llm.evaluation import placeholders
from llm.evaluation.choices import LabelFormat
from llm.schema import Config, Count, CountOrZero, Texts
from llm.tokenizer import markers

Template = Annotated[str, pydantic.BeforeValidator(placeholders.checked)]
Format = Literal["lambada", "wikitext", "piqa", "hellaswag", "copa", "multirc", "record", "wic", "wsc"]
Metric = Literal["accuracy", "exact_match", "f1", "bleu", "bleu_zh", "rouge"]

_TEXTS = ("description", "prompt", "answer", "demo_answer", "delimiter", "separator", "neutral", "extract")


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
    special_tokens: markers.Mode = None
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
    return sorted(path.stem for path in (schema.BUNDLED / "tasks").glob("*.yaml"))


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
        return schema.load(Task, name, [*flags, *map(_text_as_typed, overrides)])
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
