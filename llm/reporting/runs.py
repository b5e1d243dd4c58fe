"""What the page knows of each run.

What the page compares: each logged value, with the groups of runs in which it means the same.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llm import storage
from llm.config import schema
from llm.data.corpus import Corpus
from llm.data.dataset import FULL_SHARES
from llm.errors import UserError
from llm.scaling import config
from llm.scaling import folder as sweeps
from llm.scaling.design import counts, token_flops
from llm.training.metrics import Record, read_log
from llm.training.run_dir import Run, is_run

MAX_RUNS = 200


@dataclasses.dataclass(frozen=True)
class Summary:
    name: str
    run: Run
    records: list[Record]
    parameters: int | None
    token_flops: float | None
    """Neither is counted for fine-tuning."""

    @property
    def settings(self) -> dict[str, Any]:
        """With what the recipe does not show, since one path may have held other things at other times."""
        recipe = schema.flatten(self.run.recipe.model_dump(mode="json"))
        return self.tokenizer | self.contents(*self.inputs) | recipe

    @property
    def tokenizer(self) -> dict[str, Any]:
        return {"tokenizer's fingerprint": self.run.record.fingerprint}

    @property
    def inputs(self) -> list[str]:
        """The names of its corpora, or of its sets of examples."""
        return list(self.run.record.starts[-1].corpora)

    def digest(self, name: str) -> str | None:
        """A corpus that the run has dropped counts as it last was."""
        starts = reversed(self.run.record.starts)
        return next((start.corpora[name] for start in starts if name in start.corpora), None)

    def contents(self, *names: str) -> dict[str, Any]:
        return {f"contents of {name}": self.digest(name) for name in names}

    def text(self, name: str) -> str:
        """What a corpus was made from, whatever its tokenizer. Only the corpus itself can tell."""
        entry = self.run.recipe.data.corpora.get(name)
        return _text(entry.path if entry else None, self.digest(name))

    @property
    def steps(self) -> int:
        """Of the whole run."""
        return self.run.history(self.run.recipe).batches.steps

    def series(self, x: str, y: str) -> np.ndarray:
        """Two rows. A value that was not finite is NaN."""
        key, factor = ("tokens", self.token_flops) if x == "flops" else (x, 1)
        pairs = [(each.get(key), each[y]) for each in self.records if y in each and factor]
        numbers = [[v if isinstance(v, int | float) else np.nan for v in pair] for pair in pairs]
        return (np.array(numbers, float).reshape(-1, 2) * [factor or 1, 1]).T


@functools.cache
def _text(path: str | None, digest: str | None) -> str:
    with contextlib.suppress(UserError, OSError):
        if path and (corpus := Corpus(path)).digest == digest:
            return f"{corpus.documents:,} documents of {corpus.bytes:,} bytes"
    return f"unknown, as the corpus {digest} is no longer at its path"


def summaries(locations: Sequence[str]) -> list[Summary]:
    """A sweep stands for its runs."""
    folders: dict[str, Path] = {}
    for location in locations:
        path = storage.resolve(location)
        if not storage.is_remote(path) and sweeps.is_sweep(path):
            sweep = sweeps.Folder(path)
            found = [sweep.run(entry) for entry in sweep.entries().values() if is_run(sweep.run(entry))]
            if not found:
                raise UserError(f"No run of the sweep {location} has started.")
        else:
            found = [path]
        folders |= {str(each) if storage.is_remote(each) else os.path.abspath(each): each for each in found}
    if len(folders) > MAX_RUNS:
        raise UserError(f"That is {len(folders):,} runs, and a page takes {MAX_RUNS}. Name fewer.")
    endings = (["/".join(path.split("/")[-parts:]) for path in folders] for parts in itertools.count(1))
    names = next(each for each in endings if len(set(each)) == len(folders))
    return [_summary(name, Run(folder)) for name, folder in zip(names, folders.values(), strict=True)]


def _summary(name: str, run: Run) -> Summary:
    if run.recipe.finetune:
        return Summary(name, run, read_log(run.folder), None, None)
    return Summary(name, run, read_log(run.folder), counts(run.recipe).parameters, token_flops(run.recipe))


class Group(NamedTuple):
    runs: list[int]
    """Their places among the page's."""
    conditions: dict[str, Any]
    """Those in which it differs from another group."""


class Measure(NamedTuple):
    key: str
    """In the log."""
    groups: list[Group]

    def mark(self, run: int) -> str:
        """What follows a value or a title, to say which group it is of."""
        number = next((n for n, group in enumerate(self.groups, 1) if run in group.runs), 0)
        return f" (group {number})" if number and len(self.groups) > 1 else ""


def training_loss(runs: Sequence[Summary]) -> Measure:
    return _measure("loss", {n: _of_training(run) for n, run in enumerate(runs)})


def evaluations(runs: Sequence[Summary]) -> Iterator[Measure]:
    """Of a corpus, only the loss; or bits per byte, where the runs' tokenizers differ."""
    logged: dict[str, list[int]] = {}
    for n, run in enumerate(runs):
        for key in dict.fromkeys(key for record in run.records for key in record if key.startswith("eval/")):
            logged.setdefault(key, []).append(n)
    for key, places in logged.items():
        name, _, metric = key.removeprefix("eval/").rpartition("/")
        losses, in_bits = (logged.get(f"eval/{name}/{each}", []) for each in ("loss", "bits_per_byte"))
        by_bytes = len({runs[n].run.record.fingerprint for n in losses}) > 1
        conditions = {}
        for n in places:
            run, recipe = runs[n], runs[n].run.recipe
            if recipe.finetune or name in recipe.eval.tasks:
                conditions[n] = _of_a_task(run, name, metric)
            elif metric == ("bits_per_byte" if by_bytes and n in in_bits else "loss"):
                conditions[n] = _of_a_corpus(run, name, metric)
        if conditions:
            yield _measure(key, conditions)


def _measure(key: str, conditions: dict[int, dict[str, Any]]) -> Measure:
    keys = config.differing(list(conditions.values()))
    groups: dict[str, Group] = {}
    for n, found in conditions.items():
        own = {name: found.get(name) for name in keys}
        groups.setdefault(json.dumps(own), Group([], own)).runs.append(n)
    return Measure(key, list(groups.values()))


def _of_training(run: Summary) -> dict[str, Any]:
    recipe = run.run.recipe
    found = config.conditions(recipe) | run.tokenizer | run.contents(*run.inputs)
    del found["eval.tokens"]
    found["objective.label_smoothing"] = recipe.objective.label_smoothing
    found["data.temperature"], found["data.size_limit"] = recipe.data.temperature, recipe.data.size_limit
    total = sum(corpus.weight for corpus in recipe.data.corpora.values()) or 1
    for name, corpus in recipe.data.corpora.items():
        found[f"share of {name}"] = float(f"{corpus.weight / total:.6g}")
        found[f"data.corpora.{name}.schedule"] = corpus.schedule
    return found


def _of_a_corpus(run: Summary, name: str, metric: str) -> dict[str, Any]:
    found = config.conditions(run.run.recipe)
    if len(run.inputs) > FULL_SHARES:  # then each may be evaluated on fewer tokens
        found["corpora that share eval.tokens"] = len(run.inputs)
    if metric == "bits_per_byte":
        return found | {f"text of {name}": run.text(name)}
    return found | run.tokenizer | run.contents(name)


def _of_a_task(run: Summary, name: str, metric: str) -> dict[str, Any]:
    recipe = run.run.recipe
    if recipe.finetune:
        found = {"finetune.task": recipe.finetune.task, **run.contents(name)}
    else:
        found = {f"eval.tasks.{name}.{key}": value for key, value in recipe.eval.tasks[name]}
    # A task that scores whole texts gives `perplexity` per token; any other, per answer.
    has_words = any(f"eval/{name}/word_perplexity" in record for record in run.records)
    per_token = metric == "loss" or (metric == "perplexity" and has_words)
    return found | run.tokenizer if per_token else found
