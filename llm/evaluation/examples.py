"""A task's files as records, and the data sets whose records need work before they fit a prompt.

Each is taken as its authors distribute it, and in the flat form of Hugging Face and TFDS. The wording follows
lm-evaluation-harness, so that scores can be compared; docs/evaluating.md lists the differences.

A task's examples, and the demonstrations that go before each. No JAX.
"""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from llm import storage
from llm.config.finetune import LabelFormat
from llm.data.shuffle import permute
from llm.errors import UserError
from llm.evaluation import task as evaluation_task
from llm.evaluation.task import (
    FORMATS,
    OPTION_FIELD,
    Question,
    Task,
    expand,
    fill,
    has,
    label_format,
    text,
    value,
)
from llm.readers.base import Options
from llm.readers.inputs import Entry, open_inputs, read_records
from llm.readers.text import LineReader, Text
from llm.tokenizer import Tokenizer, prompts
from llm.tokenizer.prompts import MarkerCount

Rows = Iterator[dict[str, Any]]


def read_task_records(
    task: Task, names: Sequence[str], targets: Sequence[str], training: bool = False
) -> Iterator[Entry]:
    """With `training`, a folder or a dataset of several splits gives its training split."""
    entries = _entries(task, names, targets, training)
    if task.format is None:
        yield from entries
        return
    for entry in entries:
        try:
            rows = list(_FORMATS[task.format](entry))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{entry.where}: not a record of {task.format}: {error!r}.") from None
        yield from (entry._replace(fields={**entry.fields, **row}) for row in rows)


def _entries(task: Task, names: Sequence[str], targets: Sequence[str], training: bool) -> Iterator[Entry]:
    templates = (task.prompt, task.answer, *task.choices)
    expected = [name for template in templates for name in evaluation_task.names(template)]
    if task.format == "piqa":
        yield from _with_labels(task, names, targets, training)
    elif targets or not (task.documents or task.format == "copa"):
        for entry in read_records(
            names, task.encoding, expected=expected, targets=targets, training=training
        ):
            if "target" in expected and not entry.named and entry.fields.keys() == {"text"}:
                raise UserError(
                    f"{entry.where}: plain lines hold no answers. Name the file that is aligned with this "
                    "one: --target FILE for the data, demo_target=FILE for demonstrations."
                )
            yield entry
    else:
        for name in names:
            inputs = open_inputs([name], Options(encoding=task.encoding), training=training, quiet=True)
            if not any(isinstance(each, Text) for each in inputs):
                yield from read_records([name], task.encoding, expected=expected, training=training)
                continue
            for each in inputs:
                if isinstance(each, Text):
                    yield from _whole_file(task, each)
                else:
                    yield from read_records([each.name], task.encoding, expected=expected)


def _whole_file(task: Task, file: Text) -> Iterator[Entry]:
    if task.format not in ("copa", "wikitext"):  # the document that `data prepare` would make of it
        yield from (Entry({"text": record.load().text}, file.name) for record in file.records())
        return
    stream = LineReader(file.source, task.encoding)
    whole = stream.decode(stream.whole(), 1)
    yield from (_copa_items if task.format == "copa" else _articles)(whole, file.name)


def _with_labels(task: Task, names: Sequence[str], targets: Sequence[str], training: bool) -> Iterator[Entry]:
    """PIQA keeps the labels of valid.jsonl in valid-labels.lst."""
    if targets and len(targets) != len(names):
        raise UserError(
            f"There are {len(names)} file(s) of data and {len(targets)} of labels; give one each."
        )
    for name, target in itertools.zip_longest(names, targets):
        entries = list(read_records([name], task.encoding, training=training))
        if not target and all(has(entry, "label") for entry in entries):
            yield from entries
            continue
        if not target:
            target = re.sub(r"\.\w+(\.(gz|zst|bz2|xz))?$", "", name) + "-labels.lst"
            if "://" not in target and not storage.status(Path(target)):
                raise UserError(f"{name} has no labels, and there is no {target}. Name their file: --target.")
        labels = list(read_records([target], task.encoding))
        if len(labels) != len(entries):
            raise UserError(
                f"{name} has {len(entries):,} record(s) and {target} has {len(labels):,} label(s). "
                "Check that they belong together."
            )
        for entry, label in zip(entries, labels, strict=True):
            fields = {**entry.fields, "label": text(label, "text")}
            yield entry._replace(fields=fields, where=f"{entry.where} with {label.where}")


def _copa_items(xml: str, name: str) -> Iterator[Entry]:
    if "<!ENTITY" in xml:
        raise UserError(f"{name} declares XML entities, which COPA does not. Remove them.")
    try:
        root = ElementTree.fromstring(xml.lstrip())
    except ElementTree.ParseError as error:
        raise UserError(f"{name}: neither COPA's XML nor named .jsonl: {error}.") from None
    for number, item in enumerate(root.iter("item"), 1):
        fields = {
            "premise": item.findtext("p"),
            "choice1": item.findtext("a1"),
            "choice2": item.findtext("a2"),
        }
        label = {"1": "0", "2": "1"}.get(item.get("most-plausible-alternative", ""))
        yield Entry(fields | {"question": item.get("asks-for"), "label": label}, f"{name}, item {number}")


def _articles(whole: str, name: str) -> Iterator[Entry]:
    """Each starts at a line like ` = Title = `. A section's heading has more signs."""
    lines = whole.split("\n")
    titles = [n for n, line in enumerate(lines) if re.fullmatch(r"= (?!=).*(?<!=) =", line.strip())]
    for start, end in itertools.pairwise([0, *titles, len(lines)]):
        yield Entry({"page": "\n".join(lines[start:end])}, f"{name}:{start + 1}")


def _wikitext(entry: Entry) -> Rows:
    """Takes out the spaces that WikiText's makers put around punctuation."""
    page = text(entry, "page").replace("s '", "s'")
    for mark in "-,.":
        page = page.replace(f" @{mark}@ ", mark)
    for mark in ":;.!?,":
        page = page.replace(f" {mark} ", f"{mark} ")
    for left, right in ("()", "[]", "{}", '""', "''"):
        opens, closes = re.escape(left), re.escape(right)
        page = re.sub(rf"({opens})\s*([^{closes}]*?)\s*({closes})", r"\1\2\3", page)
    for signs in (4, 3, 2):
        page = page.replace(" ".join("=" * signs), "=" * signs)
    for old, new in ((" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")):
        page = page.replace(old, new)
    yield {"text": page}


def _lambada(entry: Entry) -> Rows:
    context, _, word = text(entry, "passage" if has(entry, "passage") else "text").rstrip().rpartition(" ")
    yield {"context": context, "word": word}


def _hellaswag(entry: Entry) -> Rows:
    def without_markup(part: str) -> str:  # WikiHow's, such as [header]
        return re.sub(r"\[.*?\]", "", part.strip().replace(" [title]", ". ")).replace("  ", " ")

    if has(entry, "ctx_a"):
        context = f"{text(entry, 'ctx_a')} {text(entry, 'ctx_b').capitalize()}"
    else:
        context = text(entry, "context")
    yield {
        "context": without_markup(f"{text(entry, 'activity_label')}: {context}"),
        "endings": [without_markup(ending) for ending in expand(["{endings}"], entry)],
    }


def _copa(entry: Entry) -> Rows:
    link = {"cause": "because", "effect": "therefore"}[text(entry, "question").strip().lower()]
    choices = [text(entry, name).strip() for name in ("choice1", "choice2")]
    yield {
        "context": f"{text(entry, 'premise').strip().removesuffix('.')} {link}",
        "endings": [choice[:1].lower() + choice[1:] for choice in choices],
    }


def _multirc(entry: Entry) -> Rows:
    if not has(entry, "passage"):
        yield {}
        return
    for question in value(entry, "passage.questions"):
        for answer in question["answers"]:
            asked = {"paragraph": text(entry, "passage.text"), "question": question["question"]}
            yield asked | {"answer": answer["text"], "label": answer.get("label")}


def _record(entry: Entry) -> Rows:
    if has(entry, "qas"):
        passage = text(entry, "passage.text")
        entities = [passage[span["start"] : span["end"] + 1] for span in value(entry, "passage.entities")]
        queries = [(qa["query"], [each["text"] for each in qa["answers"]]) for qa in value(entry, "qas")]
    else:
        passage, entities = text(entry, "passage"), expand(["{entities}"], entry)
        queries = [(text(entry, "query"), expand(["{answers}"], entry))]
    story, *highlights = passage.strip().split("\n@highlight\n")
    entities = sorted(set(entities))
    for query, answers in queries:
        yield {
            "context": story + "\n\n" + "".join(f"  - {highlight}.\n" for highlight in highlights),
            "endings": [query.replace("@placeholder", entity) for entity in entities],
            "entities": entities,
            "answers": sorted(set(answers)),
        }


def _wic(entry: Entry) -> Rows:
    yield {"word": text(entry, "sentence1")[int(text(entry, "start1")) : int(text(entry, "end1"))]}


def _wsc(entry: Entry) -> Rows:
    inside = "target." if has(entry, "target") else ""
    noun, pronoun, place = (text(entry, inside + key) for key in ("span1_text", "span2_text", "span2_index"))
    words = text(entry, "text").split()
    before, rest = words[: int(place)], " ".join(words[int(place) :])
    if not (found := re.search(re.escape(pronoun), rest, re.IGNORECASE)):
        raise UserError(f"{entry.where}: the text has no '{pronoun}' at word {place}, counting from 0.")
    passage = " ".join([*before, f"{rest[: found.start()]}*{found[0]}*{rest[found.end() :]}"])
    passage = re.sub(r""" (?=n't|[)"'.,])|(?<=[("]) """, "", passage)
    yield {"passage": passage, "noun": noun, "pronoun": pronoun}


_FORMATS: dict[str, Callable[[Entry], Rows]] = {
    "lambada": _lambada,
    "wikitext": _wikitext,
    "piqa": lambda entry: iter([{}]),
    "hellaswag": _hellaswag,
    "copa": _copa,
    "multirc": _multirc,
    "record": _record,
    "wic": _wic,
    "wsc": _wsc,
}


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
    options = {name for template in task.choices for name in evaluation_task.names(template)}

    def is_option(name: str) -> bool:
        if len(name) == 1 and task.kind != "choice":
            return name in "ABCDEFGH"  # a lower-case letter may well be an operand
        return name in options or name == "answer" or bool(OPTION_FIELD.fullmatch(name.rpartition(".")[2]))

    names = [name for name in evaluation_task.names(task.prompt) if not is_option(name)]
    if names:
        return tuple(_folded(evaluation_task.text(example.entry, name)) for name in names)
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
    for entry in read_task_records(task, names, targets, training):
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
