"""What the page knows of each run."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llm import schema, storage
from llm.data.corpus import Corpus
from llm.errors import UserError
from llm.experiment.run import Run, is_run
from llm.scaling import folder as sweeps
from llm.scaling.rules import counts, token_flops
from llm.training.metrics import Record, read_log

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
        return self.run.history(self.run.recipe).timeline.steps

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
