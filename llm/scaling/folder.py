"""A sweep's folder: what it is to run, how each run ended, and the tables that sum them up."""

import json
import math
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic

from llm import lock, results, schema, storage
from llm.errors import UserError, check_format, local_path
from llm.experiment.changes import differences
from llm.experiment.recipe import Recipe
from llm.experiment.record import migrate_recipe
from llm.experiment.run import CHECKPOINTS
from llm.scaling import comparing
from llm.scaling.config import SweepConfig
from llm.scaling.design import Trial
from llm.training.metrics import Record

FORMAT = 2  # the recipes of format 1 are those of a run before its format 3
RECORD, RESULTS, CURVES, FAILURES = "sweep.json", "results.csv", "curves.csv", "failures.csv"
RUNS, LOGS, _OUTCOMES, _LOCKS = "runs", "logs", "outcomes", ".locks"
# These change no result, but for rounding and the masks that dropout draws.
_FREE: Any = {
    **dict.fromkeys(("tokenizer", "mesh", "execution", "checkpoint", "faults", "log"), True),
    "train": {"microbatch_size", "dropout_generator"},
    "data": {"corpora": {"__all__": {"path"}}, "workers": True},
}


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
    format: int = FORMAT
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
            check_format(stored["format"], FORMAT, f"The sweep {self.path}")
            if stored["format"] == 1:
                for run in stored["runs"]:
                    run |= {key: migrate_recipe(run[key]) for key in ("base", "recipe")}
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
        conditions = [comparing.conditions(entry.recipe) for entry in entries]
        # A fit tells by these columns whether the losses compare, so each run fills them.
        keys = [*comparing.differing(conditions), *{key: None for entry in entries for key in entry.settings}]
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
                data = results.encoded(rows, ".csv") if rows else b"run,parameters,tokens,flops,loss\r\n"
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

    return differences(essence(old), essence(new))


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
