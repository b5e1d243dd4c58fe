"""A sweep's folder: what it is to run, how each run ended, and the tables that sum them up.

What is checked of a sweep's data before any of it runs.
"""

import json
import logging
import math
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic

from llm import lock, outputs, storage
from llm.config import schema
from llm.config.migrations import FORMATS, migrate
from llm.config.recipe import Recipe
from llm.config.schema import config_diff
from llm.data.corpus import Corpus, open_all
from llm.data.dataset import open_corpora
from llm.data.schedule import DataState
from llm.errors import UserError, local_path
from llm.scaling import config
from llm.scaling.config import Sweep, SweepConfig
from llm.scaling.design import Trial
from llm.training.inputs import Share, make_collator, matching_tokenizer, shares_of
from llm.training.metrics import Record
from llm.training.run_dir import CHECKPOINTS

log = logging.getLogger(__name__)


RECORD, RESULTS, CURVES, FAILURES = "sweep.json", "results.csv", "curves.csv", "failures.csv"
RUNS, LOGS, _OUTCOMES, _LOCKS = "runs", "logs", "outcomes", ".locks"
# These change no result, but for rounding and the masks that dropout draws.
_FREE: Any = {
    **dict.fromkeys(("tokenizer", "mesh", "execution", "checkpoint", "faults", "log"), True),
    "train": {"microbatch_size", "dropout_generator"},
    "data": {"corpora": {"__all__": {"path"}}, "workers": True},
}

_FEW_STEPS = 100


class Entry(Trial):
    corpora: dict[str, str]
    """Each one's digest."""
    weights: dict[str, float]
    """Of each corpus's validation loss, in the run's loss."""
    config: SweepConfig

    def loss(self, record: Record) -> float | None:
        losses = [record.get(f"eval/{name}/loss") for name in self.weights]
        return None if None in losses else math.fsum(map(operator.mul, losses, self.weights.values()))


class _Record(pydantic.BaseModel):
    format: int = FORMATS["sweep"]
    runs: list[Entry]


class Outcome(pydantic.BaseModel):
    status: Literal["finished", "diverged", "failed"]
    reason: str = ""
    evaluations: list[dict[str, float | None]] = []
    """The lines of its log that have a validation loss."""


def is_sweep(path: Path) -> bool:
    return (path / RECORD).is_file()


class Folder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.path = local_path(location).absolute()
        if not is_sweep(self.path) and (self.path.is_file() or any(self.path.glob("[!.]*"))):
            raise UserError(f"{location} exists and is not a sweep's folder (no {RECORD}).")

    def entries(self) -> dict[str, Entry]:
        if not is_sweep(self.path):
            return {}
        try:
            stored = json.loads((self.path / RECORD).read_bytes())
            stored = migrate(stored, "sweep", self.path)
            return {entry.name: entry for entry in _Record.model_validate(stored).runs}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{self.path / RECORD} is damaged; restore it from a copy. {error}") from None

    def run(self, trial: Trial) -> Path:
        return self.path / RUNS / trial.name

    def log(self, trial: Trial) -> Path:
        return self.path / LOGS / f"{trial.name}.log"

    def lock(self, name: str) -> Path:
        (self.path / _LOCKS).mkdir(parents=True, exist_ok=True)
        return self.path / _LOCKS / name

    def outcome(self, trial: Trial) -> Outcome | None:
        path = self.path / _OUTCOMES / f"{trial.name}.json"
        try:
            return Outcome.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValueError:
            raise UserError(f"{path} is damaged. Remove it, and the sweep will write it again.") from None

    def is_settled(self, trial: Trial) -> bool:
        """A run that has failed is tried again. One that has diverged would only do so again."""
        outcome = self.outcome(trial)
        return bool(outcome and outcome.status != "failed")

    def begun(self) -> dict[str, Entry]:
        """The runs that have got somewhere."""
        return {
            name: entry
            for name, entry in self.entries().items()
            if self.is_settled(entry) or storage.sizes(self.run(entry) / CHECKPOINTS)
        }

    def merged(self, wanted: Sequence[Entry]) -> list[Entry]:
        """With the earlier runs that have begun. Refuses what would change their meaning."""
        begun = self.begun()
        for new in wanted:
            same = begun.get(new.name)
            peer = next((old for old in begun.values() if old.settings == new.settings), None)
            for old, key in ((same, "recipe"), (peer or next(iter(begun.values()), None), "base")):
                if old and (changes := _changes(old, new, key)):
                    raise UserError(
                        f"{self.path} has the run {old.name}, and the sweep has changed since:\n  "
                        + "\n  ".join(changes)
                        + "\nUndo the change, or choose another --out. Adding sizes or values is fine."
                    )
        names = {new.name for new in wanted}
        return sorted([*(old for old in begun.values() if old.name not in names), *wanted], key=Trial.order)

    def store(self, wanted: Sequence[Entry]) -> None:
        with lock.waiting(self.lock("tables")):
            storage.write(self.path / RECORD, _Record(runs=self.merged(wanted)).model_dump_json().encode())
            for name in (RUNS, LOGS, _OUTCOMES):
                (self.path / name).mkdir(exist_ok=True)
            self._write_tables()

    def record(self, trial: Trial, outcome: Outcome | None) -> None:
        path = self.path / _OUTCOMES / f"{trial.name}.json"
        with lock.waiting(self.lock("tables")):
            if outcome:
                storage.write(path, outcome.model_dump_json().encode())
            else:
                path.unlink(missing_ok=True)
            self._write_tables()

    def _write_tables(self) -> None:
        tables: dict[str, list[dict[str, Any]]] = {RESULTS: [], CURVES: [], FAILURES: []}
        entries = list(self.entries().values())
        conditions = [config.conditions(entry.recipe) for entry in entries]
        # A fit tells by these columns whether the losses compare, so each run fills them.
        keys = [*config.differing(conditions), *{key: None for entry in entries for key in entry.settings}]
        for entry, own in zip(entries, conditions, strict=True):
            if (outcome := self.outcome(entry)) and outcome.status == "finished":
                filled = {key: own[key] for key in keys if key in own}
                tables[RESULTS].append(_result(entry, outcome.evaluations[-1]) | filled)
                tables[CURVES] += [
                    _point(entry, record) for record in outcome.evaluations if record["tokens"]
                ]
            elif outcome:
                tables[FAILURES].append(
                    {"run": entry.name, "status": outcome.status, "reason": outcome.reason}
                )
        for name, rows in tables.items():
            if rows or name == RESULTS:
                data = outputs.encoded(rows, ".csv") if rows else b"run,parameters,tokens,flops,loss\r\n"
                storage.write(self.path / name, data)
            else:
                (self.path / name).unlink(missing_ok=True)


def _changes(old: Entry, new: Entry, key: str) -> list[str]:
    """But for the keys that either's grid has set."""

    varied = [] if old.settings == new.settings else [*old.settings, *new.settings]
    if any(name == "data" or schema.is_within(name, ["data.corpora"]) for name in varied):
        # Never one whose held-out text the runs are compared on.
        varied += [f"the contents of.{name}" for name in old.corpora | new.corpora if name not in new.weights]

    def essence(entry: Entry) -> dict[str, Any]:
        recipe: Recipe = getattr(entry, key)
        corpora = {"the contents of": entry.corpora, "the weight of": entry.weights}
        found = schema.flatten(recipe.model_dump(exclude=_FREE) | corpora)
        return {name: value for name, value in found.items() if not schema.is_within(name, varied)}

    return config_diff(essence(old), essence(new))


def _point(entry: Entry, record: Mapping[str, Any]) -> dict[str, Any]:
    tokens = round(record["tokens"])
    return {
        "run": entry.name,
        "parameters": entry.parameters,
        "tokens": tokens,
        "flops": entry.flops / entry.tokens * tokens,
        "loss": entry.loss(dict(record)),
    }


def _result(entry: Entry, last: Mapping[str, Any]) -> dict[str, Any]:
    recipe = entry.recipe
    return {
        **_point(entry, last),
        **({"budget": entry.budget} if entry.budget else {}),
        **entry.settings,
        "non_embedding_parameters": entry.non_embedding_parameters,
        "width": recipe.model.width,
        "layers": sum(stack.layers for stack in recipe.model.stacks.values()),
        "steps": entry.steps,
        "batch_size": recipe.train.batch_size,
        "learning_rate": recipe.optimizer.learning_rate,
        **{key: value for key, value in last.items() if key.startswith("eval/")},
    }


class Data:
    """Opens each corpus once."""

    def __init__(self) -> None:
        self._opened: dict[str, Corpus] = {}

    def corpora(self, recipe: Recipe) -> dict[str, Corpus]:
        paths = {name: entry.path for name, entry in recipe.data.corpora.items() if entry.path}
        self._opened |= open_all({path: path for path in paths.values() if path not in self._opened})
        return {name: self._opened[path] for name, path in paths.items()}

    def shares(self, recipe: Recipe) -> dict[str, Share]:
        """Empty if the size of some corpus is unknown."""
        entries, corpora = recipe.data.corpora.values(), self.corpora(recipe)
        if not (entries and all(entry.path or entry.tokens for entry in entries)):
            return {}
        collator = make_collator(recipe, corpora, matching_tokenizer(recipe, corpora) if corpora else None)
        return shares_of(recipe, corpora, collator.shape, DataState())


def warn(trials: Sequence[Trial], epochs: Mapping[str, Mapping[str, float]]) -> None:
    """`epochs` is by run, and then by corpus."""
    for corpus in dict.fromkeys(name for run in epochs.values() for name in run):
        if repeating := [run[corpus] for run in epochs.values() if run.get(corpus, 0) > 1]:
            log.warning(
                "%d of %d runs repeat '%s', for up to %.2f epochs. Scaling laws assume fresh text.",
                *(len(repeating), len(trials), corpus, max(repeating)),
            )
    if apart := config.differing([config.conditions(trial.recipe) for trial in trials]):
        log.warning(
            "The runs differ in %s, which changes what the loss measures. Only runs that agree in that are "
            "ranked or fitted together.",
            ", ".join(apart),
        )
    if short := [trial.steps for trial in trials if trial.steps < _FEW_STEPS]:
        log.warning(
            "%d of %d runs have under %d steps, down to %d, and will look worse than their tokens allow. "
            "Lower train.batch_size.",
            *(len(short), len(trials), _FEW_STEPS, min(short)),
        )


def entries(sweep: Sweep, trials: Sequence[Trial], data: Data) -> list[Entry]:
    """Every run is judged on the mixture of the file's own recipe, whatever it trains on."""
    judged = sweep.base if sweep.base.data.corpora else trials[0].recipe
    for recipe in (judged, *(trial.recipe for trial in trials)):
        if not data.corpora(recipe) or data.corpora(recipe).keys() != recipe.data.corpora.keys():
            open_corpora(recipe.data)  # raises, with advice
    corpora = data.corpora(judged)
    shares = {n: x.weight for n, x in data.shares(judged).items() if x.weight and corpora[n].evaluated_tokens}
    if not shares:
        raise UserError(
            "No corpus holds out a document, so the runs would have no validation loss. Add text."
        )
    total = sum(shares.values())
    weights, found = {name: share / total for name, share in shares.items()}, []
    for trial in trials:
        digests = {name: corpus.digest for name, corpus in data.corpora(trial.recipe).items()}
        for name in weights:
            if digests.get(name) != corpora[name].digest:
                raise UserError(
                    f"Runs are compared on the held-out text of '{name}', which {trial.name} lacks. "
                    "List every corpus in the recipe, and let the grid set their weights, to 0 if need be."
                )
        found.append(Entry(**dict(trial), corpora=digests, weights=weights, config=sweep.config))
    return found
