"""`llm quickstart`: the choices that it makes for its user, its check of the result, and its default text."""

import ast
import hashlib
import itertools
import json
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import yaml

from llm import outputs, storage
from llm.api import load_recipe
from llm.config.data import SpecialTokenMode
from llm.config.schema import changed_keys
from llm.data.corpus import Corpus
from llm.data.dataset import open_corpora, token_frequencies
from llm.data.schedule import batch_schedule
from llm.errors import UserError
from llm.prepare.special_tokens import check_inputs
from llm.readers.base import FileInput, Input, ReadOptions, Split, is_pipe
from llm.readers.inputs import Texts, open_inputs
from llm.tokenizer.base import Bytes
from llm.training.inputs import MAX_EPOCHS

MARKER = "quickstart.json"
TOKENIZER = "tokenizer.model"
VOCAB_SIZE = 2048
_MIN_DOCUMENTS = 50  # enough to hold out a few percent of them
_MIN_CHARS = 2000
_MIN_STEPS = 30
_SPLITS: tuple[Split, ...] = ("file", "paragraph", "line")


class TextPlan(NamedTuple):
    """What to do with the text."""

    weights: dict[str, int]
    """Of each corpus in the mixture."""
    split: Split
    prompt: str
    """For the sample at the end."""


PYTHON = TextPlan({"source": 60, "docstrings": 30, "reference": 10}, "file", "The function returns")


def _open(names: Sequence[str], options: ReadOptions) -> list[Input]:
    inputs = open_inputs(names, options, quiet=True) if names else []  # the commands say what they read
    for each in inputs:
        if is_pipe(each):
            raise UserError(f"{each.name} is a pipe, and is needed more than once. Save it to a file first.")
    return inputs


def plan_for_text(
    inputs: Sequence[str], text_field: str | None, encoding: str, special_tokens: SpecialTokenMode = None
) -> TextPlan:
    """Reads the start of the user's text, to see how to cut it into enough documents."""
    for split in _SPLITS:
        documents = Texts(_open(inputs, ReadOptions(text_field, None, split, encoding)))
        if len(list(itertools.islice(map(len, documents), _MIN_DOCUMENTS))) == _MIN_DOCUMENTS:
            break
    check_inputs(documents.inputs, Bytes(), special_tokens)  # the new tokenizer will have the same
    start = ""
    for document in documents:
        start += document[:_MIN_CHARS] + "\n"
        if len(start) >= _MIN_CHARS and start.strip():
            return TextPlan({"text": 1}, split, start.split()[0][:20])
    raise UserError(f"The input has under {_MIN_CHARS} characters of text. Give more, or no input at all.")


def claim_output(
    folder: Path, inputs: Sequence[str] | None, text_field: str | None, encoding: str, parse: bool = False
) -> None:
    """Notes what the folder is made from. Refuses one that was made from anything else."""
    opened = _open(inputs or (), ReadOptions(encoding=encoding))
    files = {each.name: _digest(each) for each in opened}
    settings = {
        "inputs": inputs,
        "text_field": text_field or "text",
        "encoding": encoding,
        "special_tokens": "parse" if parse else None,
    }
    # The commands that follow lock the corpora and the run.
    was_started = outputs.check_folder(folder, MARKER, "a quick start")
    if was_started and (folder / TOKENIZER).exists():  # the first thing that is made of the text
        earlier = json.loads((folder / MARKER).read_bytes())
        changes = [f"other {key}" for key in changed_keys(earlier, settings) if key in settings]
        changes = changes or _changed_files(earlier, files, opened, folder)
        if changes:
            shown = ", ".join(changes if len(changes) <= 3 else [*changes[:3], "..."])
            raise UserError(
                f"{folder} holds a quick start on other text ({shown}). Choose another --out, or remove it."
            )
    folder.mkdir(parents=True, exist_ok=True)
    storage.write(folder / MARKER, json.dumps(settings | {"files": files}).encode())


def _digest(opened: Input) -> str:
    if not isinstance(opened, FileInput):
        return opened.stamp
    source = opened.source
    if not source.local:
        return source.stamp
    with source.explained(), open(source.path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{digest} {source.form}" if source.form else digest


def _changed_files(
    earlier: dict[str, Any], files: dict[str, str], opened: Sequence[Input], folder: Path
) -> list[str]:
    if "files" not in earlier:  # an older release kept no digests
        made = (folder / TOKENIZER).stat().st_mtime
        sources = [each.source for each in opened if isinstance(each, FileInput)]
        newer = (each.name for each in sources if each.local and Path(each.path).stat().st_mtime > made)
        return [f"{name} is newer" for name in newer]
    known = earlier["files"]
    if list(known.values()) == list(files.values()):  # wherever they lie now
        return []
    changes = [f"{name} is gone or left out" for name in known if name not in files]
    for name, digest in files.items():
        if known.get(name) != digest:
            changes.append(f"{name} has changed" if name in known else f"{name} is new")
    return changes


def write_recipe(path: Path, plan: TextPlan) -> None:
    """The bundled `quickstart` recipe on the corpora beside `path`, shortened if it would overfit them."""
    recipe = load_recipe("quickstart")
    tokens = sum(Corpus(path.parent / "corpora" / name).train_tokens for name in plan.weights)
    steps = max(_MIN_STEPS, MAX_EPOCHS * tokens // batch_schedule(recipe).tokens(1))
    corpora = {name: {"path": f"corpora/{name}", "weight": weight} for name, weight in plan.weights.items()}
    settings = {
        "extends": "quickstart",
        "tokenizer": TOKENIZER,
        # The paragraphs or lines of one file belong together.
        "data": {"corpora": corpora, "mask_documents": plan.split == "file"},
        "train": {"steps": min(steps, batch_schedule(recipe).steps)},
    }
    path.write_text(yaml.safe_dump(settings, sort_keys=False))


def results(run: Path) -> dict[str, tuple[float, float]]:
    """For each corpus: the last validation loss, and the entropy of its token frequencies, in nats."""
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    figures = {}
    for name, corpus in open_corpora(load_recipe(run).data).items():
        loss = last.get(f"eval/{name}/loss")
        if loss is not None:
            shares = token_frequencies(corpus)
            shares = shares[shares > 0]
            figures[name] = loss, float(-(shares * np.log(shares)).sum())
    return figures


# Tests, generated tables and other people's packages.
_LEFT_OUT = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idlelib",
    "lib2to3",
    "encodings",
    "pydoc_data",
}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_PASSAGE = 1000  # characters


def write_python_text(folder: Path) -> dict[str, Path]:
    """Three small corpora that every installation of Python has, as a JSON Lines file each.

    None repeats another's text, which would leak into validation.
    """
    corpora: dict[str, list[str]] = {"source": [], "docstrings": [], "reference": list(_language_reference())}
    for code, docstrings in _stdlib_modules():
        corpora["source"].append(code)
        corpora["docstrings"] += docstrings
    folder.mkdir(exist_ok=True)
    paths = {}
    for name, documents in corpora.items():
        lines = [json.dumps({"text": text}) + "\n" for text in dict.fromkeys(documents) if text]
        paths[name] = folder / f"{name}.jsonl"
        paths[name].write_text("".join(lines))
    return paths


def _stdlib_modules() -> Iterator[tuple[str, list[str]]]:
    """Each module's code without its docstrings, and those."""
    root = Path(sysconfig.get_path("stdlib"))
    folders = [path for path in root.iterdir() if path.is_dir() and path.name not in _LEFT_OUT]
    for path in sorted([*root.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]):
        if _LEFT_OUT & set(path.relative_to(root).parts) or path.name.startswith("_sysconfigdata"):
            continue
        try:
            text = path.read_text(encoding="utf-8")
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text)
        except (SyntaxError, ValueError):
            continue
        docstrings = []
        cut: set[int] = set()
        for node in ast.walk(tree):
            if isinstance(node, _DOCUMENTED) and (docstring := ast.get_docstring(node)):
                docstrings.append(docstring.encode(errors="replace").decode())
                cut.update(range(node.body[0].lineno - 1, node.body[0].end_lineno or 0))
        yield "\n".join(line for n, line in enumerate(text.split("\n")) if n not in cut), docstrings


def _language_reference() -> Iterator[str]:
    """The topics overlap, so each paragraph is kept once, in passages of a few."""
    paragraphs = [part.strip("\n") for text in topics.values() for part in text.split("\n\n")]
    passage = ""
    for paragraph in dict.fromkeys(paragraphs):
        passage += paragraph + "\n\n"
        if len(passage) > _PASSAGE:
            yield passage
            passage = ""
    yield passage
