"""What a report knows of each run, and which runs' metrics are comparable."""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llm import storage
from llm.config import schema
from llm.config.recipe import Recipe
from llm.data.corpus import Corpus
from llm.data.dataset import EVAL_BUDGET_FACTOR
from llm.errors import UserError
from llm.scaling.config import differing_keys, loss_settings
from llm.scaling.design import counts, token_flops
from llm.scaling.folder import SweepFolder, is_sweep
from llm.training.metrics import Record, read_log
from llm.training.run_dir import Run, is_run

_MAX_RUNS = 200


@dataclasses.dataclass(frozen=True)
class RunSummary:
    name: str
    run: Run
    records: list[Record]
    """The lines of its log."""
    parameters: int | None
    token_flops: float | None
    """Neither is counted for fine-tuning."""

    @property
    def recipe(self) -> Recipe:
        return self.run.recipe

    @property
    def total_steps(self) -> int:
        return self.run.history(self.recipe).batches.steps

    @property
    def fingerprint(self) -> str:
        """Its tokenizer's."""
        return self.run.record.fingerprint

    @property
    def input_names(self) -> list[str]:
        """Of its corpora, or of its sets of examples."""
        return list(self.run.record.starts[-1].corpora)

    def digest(self, name: str) -> str | None:
        """A corpus that the run has dropped counts as it last was."""
        launches = reversed(self.run.record.starts)
        return next((launch.corpora[name] for launch in launches if name in launch.corpora), None)

    def identity(self, *input_names: str) -> dict[str, Any]:
        """What the tokenizer and these inputs held. A path in the recipe may have held something else."""
        digests = {f"contents of {name}": self.digest(name) for name in input_names}
        return {"tokenizer's fingerprint": self.fingerprint, **digests}

    @property
    def settings(self) -> dict[str, Any]:
        return self.identity(*self.input_names) | schema.flatten(self.recipe.model_dump(mode="json"))

    def series(self, x: str, y: str) -> np.ndarray:
        """The logged values of x and y, as two rows. A value that was not finite is NaN."""
        key, factor = ("tokens", self.token_flops) if x == "flops" else (x, 1)
        if not factor:
            return np.zeros((2, 0))
        pairs = [(record.get(key), record[y]) for record in self.records if y in record]
        numbers = [[v if isinstance(v, int | float) else np.nan for v in pair] for pair in pairs]
        return (np.array(numbers, float).reshape(-1, 2) * [factor, 1]).T


def load_summaries(locations: Sequence[str]) -> list[RunSummary]:
    """Of run folders. A sweep's folder stands for its runs."""
    folders: dict[str, Path] = {}
    for location in locations:
        path = storage.resolve(location)
        found = [path]
        if not storage.is_remote(path) and is_sweep(path):
            sweep = SweepFolder(path)
            found = [sweep.run(entry) for entry in sweep.entries().values() if is_run(sweep.run(entry))]
            if not found:
                raise UserError(f"No run of the sweep {location} has started.")
        folders |= {storage.absolute(each): each for each in found}
    if len(folders) > _MAX_RUNS:
        raise UserError(f"That is {len(folders):,} runs, and a page takes {_MAX_RUNS}. Name fewer.")
    # Each run is named by as much of the end of its path as tells them all apart.
    for parts in itertools.count(1):
        names = ["/".join(path.split("/")[-parts:]) for path in folders]
        if len(set(names)) == len(folders):
            break
    return [_summary(name, Run(folder)) for name, folder in zip(names, folders.values(), strict=True)]


def _summary(name: str, run: Run) -> RunSummary:
    if run.recipe.finetune:
        return RunSummary(name, run, read_log(run.folder), None, None)
    return RunSummary(name, run, read_log(run.folder), counts(run.recipe).parameters, token_flops(run.recipe))


class ComparableRuns(NamedTuple):
    """Runs in which a metric measures the same thing."""

    runs: list[int]
    """Their indices among the report's."""
    conditions: dict[str, Any]
    """The settings in which they differ from another group."""


class GroupedMetric(NamedTuple):
    key: str
    """In the log."""
    groups: list[ComparableRuns]

    def group_label(self, run: int) -> str:
        """What follows a value or a title, to say which group it is of."""
        number = next((n for n, group in enumerate(self.groups, 1) if run in group.runs), 0)
        return f" (group {number})" if number and len(self.groups) > 1 else ""


def training_loss(runs: Sequence[RunSummary]) -> GroupedMetric:
    return _grouped("loss", {index: _training_conditions(run) for index, run in enumerate(runs)})


def eval_metrics(runs: Sequence[RunSummary]) -> Iterator[GroupedMetric]:
    """Of a corpus, only the loss; or bits per byte, where the runs' tokenizers differ."""
    logged_by: dict[str, list[int]] = {}
    for index, run in enumerate(runs):
        for key in dict.fromkeys(key for record in run.records for key in record if key.startswith("eval/")):
            logged_by.setdefault(key, []).append(index)
    for key, indices in logged_by.items():
        name, _, metric = key.removeprefix("eval/").rpartition("/")
        with_loss = logged_by.get(f"eval/{name}/loss", [])
        with_bits = logged_by.get(f"eval/{name}/bits_per_byte", [])
        tokenizers_differ = len({runs[index].fingerprint for index in with_loss}) > 1
        conditions = {}
        for index in indices:
            run = runs[index]
            if run.recipe.finetune or name in run.recipe.eval.tasks:
                conditions[index] = _task_conditions(run, name, metric)
            elif metric == ("bits_per_byte" if tokenizers_differ and index in with_bits else "loss"):
                conditions[index] = _corpus_conditions(run, name, metric)
        if conditions:
            yield _grouped(key, conditions)


def _grouped(key: str, conditions: dict[int, dict[str, Any]]) -> GroupedMetric:
    """`conditions` has, for each run, all the settings that decide what the metric measures."""
    differing = differing_keys(list(conditions.values()))
    groups: dict[str, ComparableRuns] = {}
    for index, settings in conditions.items():
        own = {name: settings.get(name) for name in differing}
        groups.setdefault(json.dumps(own), ComparableRuns([], own)).runs.append(index)
    return GroupedMetric(key, list(groups.values()))


def _training_conditions(run: RunSummary) -> dict[str, Any]:
    recipe = run.recipe
    conditions = loss_settings(recipe) | run.identity(*run.input_names)
    del conditions["eval.tokens"]
    conditions["objective.label_smoothing"] = recipe.objective.label_smoothing
    conditions["data.temperature"] = recipe.data.temperature
    conditions["data.size_limit"] = recipe.data.size_limit
    total = sum(corpus.weight for corpus in recipe.data.corpora.values()) or 1
    for name, corpus in recipe.data.corpora.items():
        conditions[f"share of {name}"] = float(f"{corpus.weight / total:.6g}")
        conditions[f"data.corpora.{name}.schedule"] = corpus.schedule
    return conditions


def _corpus_conditions(run: RunSummary, name: str, metric: str) -> dict[str, Any]:
    conditions = loss_settings(run.recipe)
    if len(run.input_names) > EVAL_BUDGET_FACTOR:  # then each may be evaluated on fewer tokens
        conditions["corpora that share eval.tokens"] = len(run.input_names)
    if metric != "bits_per_byte":
        return conditions | run.identity(name)
    entry = run.recipe.data.corpora.get(name)
    return conditions | {f"text of {name}": _describe_text(entry.path if entry else None, run.digest(name))}


@functools.cache
def _describe_text(path: str | None, digest: str | None) -> str:
    """What a corpus was made from, whatever its tokenizer. Only the corpus itself can tell."""
    with contextlib.suppress(UserError, OSError):
        if path and (corpus := Corpus(path)).digest == digest:
            return f"{corpus.documents:,} documents of {corpus.bytes:,} bytes"
    return f"unknown, as the corpus {digest} is no longer at its path"


def _task_conditions(run: RunSummary, name: str, metric: str) -> dict[str, Any]:
    recipe = run.recipe
    conditions: dict[str, Any]
    if recipe.finetune:
        conditions = {"finetune.task": recipe.finetune.task, f"contents of {name}": run.digest(name)}
    else:
        conditions = {f"eval.tasks.{name}.{key}": value for key, value in recipe.eval.tasks[name]}
    # A task that scores whole texts gives `perplexity` per token; any other, per answer.
    scores_texts = any(f"eval/{name}/word_perplexity" in record for record in run.records)
    per_token = metric == "loss" or (metric == "perplexity" and scores_texts)
    return conditions | run.identity() if per_token else conditions
