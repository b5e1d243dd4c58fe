"""A task's files as records, and the data sets whose records need work before they fit a prompt.

Each is taken as its authors distribute it, and in the flat form of Hugging Face and TFDS. The wording follows
lm-evaluation-harness, so that scores can be compared; docs/evaluating.md lists the differences.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from llm import storage
from llm.errors import UserError
from llm.evaluation import placeholders
from llm.evaluation.placeholders import expand, has, text, value
from llm.evaluation.task import Task
from llm.readers import Options, open_inputs
from llm.readers.lines import Stream
from llm.readers.records import Entry, read_records
from llm.readers.text import Text


def read(task: Task, names: Sequence[str], targets: Sequence[str], training: bool = False) -> Iterator[Entry]:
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
    expected = [name for template in templates for name in placeholders.names(template)]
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
    stream = Stream(file.source, task.encoding)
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


Rows = Iterator[dict[str, Any]]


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
