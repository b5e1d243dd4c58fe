"""A task's examples, and the demonstrations that go before each. No JAX."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llm.data.order import permute
from llm.errors import UserError
from llm.evaluation import formats, placeholders
from llm.evaluation.choices import FORMATS, OPTION_FIELD, LabelFormat, Question, label_format
from llm.evaluation.placeholders import expand, fill
from llm.evaluation.task import Task
from llm.readers.records import Entry
from llm.tokenizer import Tokenizer, prompts
from llm.tokenizer.markers import MarkerCount


class Example(NamedTuple):
    """Its texts are `prompts.Prompt`s, which know the task's own text from the record's."""

    entry: Entry
    prompt: str
    answers: list[str]
    """Each of them is right."""
    choices: list[str]
    demos: tuple[str, ...] = ()


def read_examples(task: Task) -> list[Example]:
    if not task.data:
        raise UserError("The task names no data. Give its file: --data FILE, or in a recipe the key data.")
    own = task.shots and not task.demos
    # All of the data gives the demonstrations and decides how labels are read, so a limit changes neither.
    whole = own or (task.kind == "choice" and not task.label_format)
    examples = list(itertools.islice(_read(task, task.data, task.target), None if whole else task.limit))
    if not examples:
        raise UserError(f"There are no examples in {', '.join(task.data)}.")
    examples, form = _with_right_choices(task, examples)
    if not task.shots:
        return examples[: task.limit]
    pool = examples
    if not own:
        pool, _ = _with_right_choices(
            task, list(_read(task, task.demos, task.demo_target, training=True)), form
        )
    shown = [(_question(task, each), _shown(task, each)) for each in pool]
    return [
        example._replace(demos=_draw(task, shown, example, number))
        for number, example in enumerate(examples[: task.limit])
    ]


def check_special_tokens(task: Task, examples: Sequence[Example], tokenizer: Tokenizer) -> None:
    """Counts the records whose fields spell one, and refuses a file that is written in them."""
    counts: dict[str, MarkerCount] = collections.defaultdict(MarkerCount)
    for each in examples:
        texts = (each.prompt, *(each.choices or each.answers))
        # Plain files are one document each, and count together.
        name = each.entry.file or ", ".join(task.data)
        counts[name].add(tokenizer, *(field for text in texts for field in prompts.fields(text)))
    for demo in dict.fromkeys(demo for each in examples for demo in each.demos if task.demos):
        counts[", ".join(task.demos)].add(tokenizer, *prompts.fields(demo))
    for name, count in counts.items():
        count.check(name, task.special_tokens)


def _question(task: Task, example: Example) -> tuple[str, ...]:
    """The same for two examples that ask the same, whatever their spacing, letter case and choices."""
    options = {name for template in task.choices for name in placeholders.names(template)}

    def is_option(name: str) -> bool:
        if len(name) == 1 and task.kind != "choice":
            return name in "ABCDEFGH"  # a lower-case letter may well be an operand
        return name in options or name == "answer" or bool(OPTION_FIELD.fullmatch(name.rpartition(".")[2]))

    names = [name for name in placeholders.names(task.prompt) if not is_option(name)]
    if names:
        return tuple(_folded(placeholders.text(example.entry, name)) for name in names)
    return _folded(example.prompt), *sorted(map(_folded, example.choices))


def _folded(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(" .?")


def _draw(
    task: Task, pool: Sequence[tuple[tuple[str, ...], str]], example: Example, number: int
) -> tuple[str, ...]:
    """The nearest to the prompt is drawn first, so fewer shots are the end of more."""
    own = _question(task, example)
    shuffled = (pool[permute(n, len(pool), "demos", task.seed, number)] for n in range(len(pool)))
    drawn = list(itertools.islice((text for question, text in shuffled if question != own), task.shots))
    if len(drawn) < task.shots:
        raise UserError(
            f"{task.shots} shots need as many examples with another question than that at "
            f"{example.entry.where}, but {', '.join(task.demos or task.data)} has {len(drawn)}. "
            "Ask for fewer, or give other --demos."
        )
    return tuple(reversed(drawn))


def _shown(task: Task, example: Example) -> str:
    answer = example.answers[0]
    if task.demo_answer is not None:
        answer = fill(task.demo_answer, example.entry, task.parses)
    return prompts.join(example.prompt, prompts.fixed(task.delimiter), answer) if example.prompt else answer


def _read(
    task: Task, names: Sequence[str], targets: Sequence[str], training: bool = False
) -> Iterator[Example]:
    for entry in formats.read(task, names, targets, training):
        answers = expand([task.answer], entry, task.parses)
        choices = expand(task.choices, entry, task.parses)
        if task.documents:
            yield from (Example(entry, "", [text], []) for text in answers if text.strip())
            continue
        if not answers or not all(text.strip() for text in answers + choices):
            raise UserError(f"{entry.where}: the answer, or a choice, is empty. Mend or remove the record.")
        if task.kind == "likelihood" and len(answers) > 1:
            raise UserError(f"{entry.where}: there are {len(answers)} answers, and likelihood scores one.")
        yield Example(entry, fill(task.prompt, entry, task.parses), answers, choices)


def _with_right_choices(
    task: Task, examples: list[Example], known: LabelFormat | None = None
) -> tuple[list[Example], LabelFormat | None]:
    """With the choices that the answers name in place of the answers; and how they name them."""
    if task.kind != "choice" or not examples:
        return examples, None
    questions = []
    for each in examples:
        names, where = expand(task.labels, each.entry) or each.choices, each.entry.where
        if len(names) != len(each.choices):
            raise UserError(f"{where}: the task has {len(names)} labels for {len(each.choices)} choices.")
        questions.append(Question(each.answers, names, where))
    allowed: list[LabelFormat] = [form for form in FORMATS if form != "field"]
    if task.label_format:
        allowed = [task.label_format]
    elif task.labels:  # Hugging Face and TFDS hold such names as their numbers
        numbered = any(name.strip().isdecimal() for each in questions for name in each.choices)
        allowed = ["text"] if numbered else ["text", "from_0"]
    form = label_format(questions, "label_format", allowed, known)
    return [
        each._replace(answers=[each.choices[n] for n in question.indices(form)])
        for each, question in zip(examples, questions, strict=True)
    ], form
