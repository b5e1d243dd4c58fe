"""Migrations of stored configs.

`run.json`, `sweep.json` and a model's description embed the config classes, so every recipe key is part of a
stored format. All three are read through `migrate`. A new key needs a default that keeps a stored config's
meaning, or else a new format and a migration here.
"""

import copy
from collections.abc import Callable
from typing import Any, Literal

from llm.errors import check_format

Kind = Literal["run", "sweep", "model"]
Stored = dict[str, Any]


def _pin_ramp_and_dropout(recipe: Stored) -> None:
    """Before run format 3, a ramp grew by whole microbatches, and Threefry drew dropout's masks."""
    train = recipe["train"]
    if train.get("ramp"):
        train["ramp"]["granularity"] = min(train["microbatch_size"], train["batch_size"])
    drops = any(train.get(key) for key in ("dropout", "attention_dropout", "activation_dropout"))
    train["dropout_generator"] = "threefry" if drops else "hash"


def _run_2_to_3(run: Stored) -> None:
    for launch in run["starts"]:
        _pin_ramp_and_dropout(launch["recipe"])


def _sweep_1_to_2(sweep: Stored) -> None:
    for run in sweep["runs"]:
        _pin_ramp_and_dropout(run["base"])
        _pin_ramp_and_dropout(run["recipe"])


# Entry n changes format n + 1 into the next, in place. None: the next format only adds optional fields.
_MIGRATIONS: dict[Kind, list[Callable[[Stored], None] | None]] = {
    "run": [None, _run_2_to_3],
    "sweep": [_sweep_1_to_2],
    "model": [None],
}
FORMATS: dict[Kind, int] = {kind: len(steps) + 1 for kind, steps in _MIGRATIONS.items()}
"""The formats that this release writes."""


def migrate(stored: Stored, kind: Kind, name: object) -> Stored:
    """The JSON of a run, sweep or model of any format, in the current one. Refuses a later format."""
    check_format(stored["format"], FORMATS[kind], f"The {kind} {name}")
    if stored["format"] == FORMATS[kind]:
        return stored
    stored = copy.deepcopy(stored)
    for step in _MIGRATIONS[kind][int(stored["format"]) - 1 :]:
        if step:
            step(stored)
    return stored | {"format": FORMATS[kind]}
