"""`run.json` as bytes, at a size that grows with a run's corpora plus its starts, and not their product.

A start with many corpora, unless it is the last, leaves out `corpora`, `sizes` and `recipe.data.corpora`.
Under `differences` it has the entries of those tables that differ from the next start's, with null for one
that it lacks. It also leaves out `recipe.data.languages` if the next start has the same.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import pydantic_core

from llm.data.config import CorpusConfig
from llm.experiment.record import Record, Start, migrate

_FEW_CORPORA = 32  # a start with no more is written whole, for people and scripts to read
_DIFFERENCES = "differences"


def dump(record: Record) -> bytes:
    starts = [_shortened(start, following) for start, following in itertools.pairwise(record.starts)]
    stored = record.model_dump(exclude={"starts"}) | {"starts": [*starts, record.starts[-1]]}
    return pydantic_core.to_json(stored, indent=1)


def load(stored: dict[str, Any]) -> Record:
    """From the JSON of any format. Starts that have the same tables share them in memory too."""
    stored = migrate(stored)
    starts: list[Start] = []
    for start in reversed(stored["starts"]):
        is_short = starts and _DIFFERENCES in start
        starts.append(_restored(start, starts[-1]) if is_short else Start.model_validate(start))
    return Record.model_validate(stored | {"starts": starts[::-1]})


def _shortened(start: Start, following: Start) -> Start | dict[str, Any]:
    data, later = start.recipe.data, following.recipe.data
    if len(data.corpora) <= _FEW_CORPORA:
        return start
    left_out = {"corpora", "languages"} if data.languages == later.languages else {"corpora"}
    exclude: Any = {"corpora": True, "sizes": True, "recipe": {"data": left_out}}
    differences = {
        "recipe.data.corpora": _difference(data.corpora, later.corpora),
        "corpora": _difference(start.corpora, following.corpora),
        "sizes": _difference(start.sizes, following.sizes),
    }
    return start.model_dump(mode="json", exclude=exclude) | {_DIFFERENCES: differences}


def _restored(stored: dict[str, Any], following: Start) -> Start:
    start, later = Start.model_validate(stored | {"corpora": {}}), following.recipe.data
    differences = stored[_DIFFERENCES]
    entries = {
        name: None if entry is None else CorpusConfig.model_validate(entry)
        for name, entry in differences["recipe.data.corpora"].items()
    }
    shared: dict[str, Any] = {"corpora": _patched(later.corpora, entries)}
    if "languages" not in stored["recipe"]["data"]:
        shared["languages"] = later.languages
    # Validation would go through every corpus again, and copy the tables.
    start.recipe = start.recipe.model_copy(update={"data": start.recipe.data.model_copy(update=shared)})
    start.corpora = _patched(following.corpora, differences["corpora"])
    start.sizes = _patched(following.sizes, differences["sizes"])
    return start


def _difference(table: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    if table is base:
        return {}
    changed = {name: x for name, x in table.items() if x is not base.get(name) and x != base.get(name)}
    return changed | {name: None for name in base if name not in table}


def _patched(base: dict[str, Any], difference: dict[str, Any]) -> dict[str, Any]:
    if not difference:
        return base
    table = base | difference
    for name, entry in difference.items():
        if entry is None:
            del table[name]
    return table
