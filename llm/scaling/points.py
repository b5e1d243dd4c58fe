"""Finished runs, from a sweep's tables or from anyone's."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llm.config import schema
from llm.config.recipe import Recipe
from llm.errors import UserError, nearest
from llm.finetune.labels import spelled
from llm.readers.fields import listed, lookup
from llm.readers.inputs import Entry, read_records
from llm.scaling import config
from llm.scaling.config import changes_validation_loss

log = logging.getLogger(__name__)


MAX_POINTS = 5000
LARGEST = 1e60
_NAMES = {
    "parameters": "params n size modelsize numparams nparams numparameters parametercount",
    "tokens": "d trainingtokens traintokens numtokens ntokens tokencount datasetsize",
    "flops": "c flop compute trainingflop trainingflops trainflops trainingcompute",
    "loss": "finalloss valloss validationloss evalloss testloss",
    "budget": "",
    "non_embedding_parameters": "nonembeddingparams",
    "run": "",
}
_NEEDED = ("parameters", "tokens", "flops", "loss")
_NO_LOSS = ("", "nan", "inf", "na", "n/a", "#n/a", "none", "null", "-")
_SUMMARIES = ("total", "sum", "average", "mean")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,_' \u00a0\u202f]\d{3})+(\.\d+)?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Selection:
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Theirs, by our name."""
    where: Mapping[str, str] = dataclasses.field(default_factory=dict)
    max_loss: float = math.inf
    max_flops: float = math.inf
    encoding: str = "utf-8"
    known_units: bool = False
    """As in a sweep's own tables, whose counts may be ones that would look like a mistake in another."""


class Points(NamedTuple):
    """An array each."""

    parameters: np.ndarray
    tokens: np.ndarray
    flops: np.ndarray
    loss: np.ndarray
    budget: np.ndarray
    """0 where the table names none."""
    non_embedding_parameters: np.ndarray
    """Likewise."""
    run: np.ndarray

    def take(self, chosen: Any) -> "Points":
        return Points(*(column[chosen] for column in self))


def clusters(numbers: np.ndarray, tolerance: float = 0.01) -> np.ndarray:
    """Numbers the values from the smallest on. Those within `tolerance` of a cluster's first share it."""
    labels, label, first = np.zeros(len(numbers), int), -1, -math.inf
    for index in np.argsort(numbers):
        if numbers[index] > first * (1 + tolerance):
            label, first = label + 1, numbers[index]
        labels[index] = label
    return labels


def read_points(source: str | Path, selection: Selection, limit: int | None = MAX_POINTS) -> Points:
    """Where columns are recipe keys, a point is the best setting's loss, averaged over its seeds."""
    rows, settings, conditions, varied = list[dict[str, Any]](), [], [], dict[str, None]()
    for entry, row in _rows(str(source), selection):
        if len(rows) == limit:
            raise UserError(f"{source} has over {limit:,} runs, the limit. Choose some with --where.")
        keys = [name for name in entry.fields if name.partition(".")[0] in Recipe.model_fields]
        keys = [name for name in keys if name not in selection.columns.values()]
        rows.append(row)
        conditions.append(_conditions(entry, keys, selection))
        varied |= dict.fromkeys(keys)
        settings.append(str([entry.fields[name] for name in keys if name != "train.seed"]))
    if not rows:
        raise UserError(f"{source} has no finished run, or none that the options keep.")
    if apart := config.differing(conditions):
        key = max(apart, key=lambda name: name.count("."))  # not a whole section
        raise UserError(
            f"The runs of {source} differ in {listed(apart)}, so their losses do not measure the same thing. "
            f"Fit one value at a time, as with --where {key}={conditions[0].get(key, '')}."
        )
    points = Points(*(np.array([row[name] for row in rows]) for name in Points._fields))
    ratio = np.median(points.flops / points.parameters / points.tokens) / 6
    if not (selection.known_units or 0.1 < ratio < 1000):
        raise UserError(
            f"{source}: the FLOPs are {ratio:.2g} times 6 x parameters x tokens, so the units differ. "
            "Give FLOPs as a plain count, such as 1e21."
        )
    if varied and len((best := _best_settings(points, np.array(settings))).loss) < len(rows):
        log.info(
            "%d runs make %d points: for each, the best of %s, with seeds averaged. To choose, use --where.",
            *(len(rows), len(best.loss), listed(varied)),
        )
        points = best
    return points


def _conditions(entry: Entry, keys: Sequence[str], selection: Selection) -> dict[str, str]:
    """The settings that change what its loss measures."""
    per_token = "bits_per_byte" not in selection.columns.get("loss", "")
    deciding = [key for key in keys if changes_validation_loss(key) or (key == "tokenizer" and per_token)]
    return {key: spelled(entry.fields[key]) for key in deciding}


def _best_settings(points: Points, settings: np.ndarray) -> Points:
    lengths = clusters(np.where(points.budget > 0, points.budget, points.tokens))
    groups: dict[tuple[float, int], dict[str, list[int]]] = {}
    for index, place in enumerate(zip(points.parameters, lengths, strict=True)):
        groups.setdefault(place, {}).setdefault(settings[index], []).append(index)
    best = [min(group.values(), key=lambda seeds: points.loss[seeds].mean()) for group in groups.values()]
    means = np.array([points.loss[seeds].mean() for seeds in best])
    return points.take([seeds[0] for seeds in best])._replace(loss=means)


def _rows(source: str, selection: Selection) -> Iterator[tuple[Entry, dict[str, Any]]]:
    for ours in selection.columns.keys() - _NAMES.keys():
        raise UserError(f"--column {ours}=...: no such column. Did you mean {nearest(ours, _NAMES)}?")
    expected, unfinished = (*selection.columns.values(), *_NEEDED, "Model Size"), []
    for entry in read_records([source], selection.encoding, header=True, expected=expected):
        fields, where = entry.fields, entry.where
        found = (lookup(fields, name, where, "--where")[1] for name in selection.where)
        if any(_plain(x) != _plain(y) for x, y in zip(found, selection.where.values(), strict=True)):
            continue
        if (first := _plain(next(iter(fields.values())))) in _SUMMARIES:
            raise UserError(f"{where}: the row '{first}' is no run. Remove it.")
        cells = {ours: _cell(entry, ours, selection.columns.get(ours)) for ours in _NAMES}
        if cells["loss"].lower() in _NO_LOSS:
            unfinished.append(where)
            continue
        row = _row(cells, where)
        if min(row["parameters"], row["tokens"]) < 1000 and not selection.known_units:
            raise UserError(
                f"{where}: that is {row['parameters']:g} parameters and {row['tokens']:g} tokens, so the "
                "units differ. Give plain counts, or ones such as 124M and 2.5B."
            )
        if row["loss"] <= selection.max_loss and (row["budget"] or row["flops"]) <= selection.max_flops:
            yield entry, row
    if unfinished:
        log.warning("Left out %d run(s) without a loss. The first: %s.", len(unfinished), unfinished[0])


def _plain(value: Any) -> str:
    return spelled(value).casefold()


def _cell(entry: Entry, ours: str, theirs: str | None) -> str:
    def bare(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    if theirs is None:
        found = [name for name in entry.fields if bare(name) == bare(ours)]
        found = found or [name for name in entry.fields if bare(name) in _NAMES[ours].split()]
        if len(found) > 1 or (not found and ours in ("parameters", "loss")):
            problem = (
                f"{listed(found)} could each be" if found else f"none of {listed(entry.fields)} is known as"
            )
            raise UserError(f"{entry.where}: {problem} the {ours}. Name it with --column {ours}=NAME.")
        theirs = next(iter(found), None)
    value = None if theirs is None else lookup(entry.fields, theirs, entry.where, "--column")[1]
    return "" if value is None else str(value).strip()


def _row(cells: Mapping[str, str], where: str) -> dict[str, Any]:
    row: dict[str, Any] = {"run": cells["run"]}
    for name in cells.keys() - {"run"}:
        row[name] = amount(cells[name], grouped=name != "loss") if cells[name] else 0.0
        if not row[name] and (cells[name] or name == "parameters"):
            raise UserError(
                f"{where}: {name} is {cells[name]!r:.40}, not a positive number such as 2.85, 1.2e9 or 124M."
            )
    if not (row["tokens"] or row["flops"]):
        raise UserError(
            f"{where}: it needs tokens or FLOPs. Name a column with --column tokens=NAME or flops=NAME."
        )
    row["tokens"] = row["tokens"] or row["flops"] / 6 / row["parameters"]
    row["flops"] = row["flops"] or 6 * row["parameters"] * row["tokens"]
    return row


def amount(text: str, grouped: bool = True) -> float:
    """A table's cell, or 0 if that is no positive number.

    A spreadsheet writes commas. One is a decimal point, unless it can be `grouped` thousands.
    """
    text = text.strip().upper()
    text = re.sub(r"[^\d.]", "", text) if grouped and _GROUPED.fullmatch(text) else text.replace(",", ".")
    try:
        value = schema.parse_float(text)
    except ValueError:
        return 0.0
    return value if 0 < value < LARGEST else 0.0
