"""Which rows each step of a run takes, through every change of batch and mixture. Part of the run format."""

import bisect
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from llm.config.data import CorpusConfig
from llm.config.recipe import Recipe
from llm.config.training import TrainConfig
from llm.data.mixture import MixtureSchedule

EXAMPLES = "train"  # in fine-tuning, they are the one corpus


class Phase(NamedTuple):
    """A stretch of steps with one batch size."""

    first_step: int
    first_row: int
    batch_size: int


class BatchSchedule:
    """Steps count from 1, and rows from 0. `config` decides what follows `done` steps of `rows` rows."""

    def __init__(
        self,
        config: TrainConfig,
        seq_len: int,
        data_state: Sequence[Phase] = (),
        done: int = 0,
        rows: int = 0,
    ) -> None:
        self.seq_len = seq_len
        later = _phases(config, seq_len, done + 1, rows)
        if (
            data_state and data_state[-1].batch_size == later[0].batch_size
        ):  # or each restart would add a phase
            del later[0]
        self.phases = [*data_state, *later]
        self.steps = config.steps or self.first_step_with(config.tokens or 0)

    def rows(self, step: int) -> range:
        phase = self.phases[bisect.bisect_right(self.phases, step, key=lambda phase: phase.first_step) - 1]
        first = phase.first_row + (step - phase.first_step) * phase.batch_size
        return range(first, first + phase.batch_size)

    def tokens(self, step: int) -> int:
        """Tokens trained on once `step` is done."""
        return self.rows(step + 1).start * self.seq_len

    def padding(self, microbatch: int) -> float:
        """The sequences that the run computes for each that it trains on: steps fill whole microbatches."""
        ends = [phase.first_step for phase in self.phases[1:]] + [self.steps + 1]
        computed = trained = 0
        for (first, _, size), end in zip(self.phases, ends, strict=True):
            steps = max(0, min(end, self.steps + 1) - first)
            computed += steps * math.ceil(size / microbatch) * microbatch
            trained += steps * size
        return computed / trained

    def first_step_with(self, tokens: int) -> int:
        return bisect.bisect_left(range(tokens + 1), tokens, key=self.tokens)


def _phases(config: TrainConfig, seq_len: int, step: int, row: int) -> list[Phase]:
    full, ramp = config.batch_size, config.ramp
    phases = []
    for size, until in config.stages or ():
        if (steps := -(-(until - row * seq_len) // (size * seq_len))) > 0:
            phases.append(Phase(step, row, size))
            step, row = step + steps, row + steps * size
    while ramp and ramp.start < full:
        growth, unit = full - ramp.start, config.granularity
        ideal = ramp.start + growth * row * seq_len // ramp.tokens
        size = max(unit, ideal // unit * unit)
        if max(size, ideal) >= full:
            break
        phases.append(Phase(step, row, size))
        next_row = -(-(min(size + unit, full) - ramp.start) * ramp.tokens // (growth * seq_len))
        steps = -(-(next_row - row) // size)
        step, row = step + steps, row + steps * size
    return [*phases, Phase(step, row, full)]


def batch_schedule(recipe: Recipe) -> BatchSchedule:
    return BatchSchedule(recipe.train, recipe.data.seq_len)


class DataState(NamedTuple):
    """What a run has behind it at a checkpoint. By default, nothing."""

    phases: tuple[Phase, ...] = ()
    step: int = 0
    row: int = 0
    mixture: MixtureSchedule = MixtureSchedule()
    languages: tuple[str, ...] = ()
    sizes: Mapping[str, int] = MappingProxyType({})
    """Of all the corpora that it has had."""

    def schedule_for(self, recipe: Recipe, sizes: Mapping[str, int]) -> "DataSchedule":
        """The recipe decides the steps after the checkpoint. `sizes` has its corpora's training tokens."""
        data = recipe.data.replace(corpora={EXAMPLES: CorpusConfig()}) if recipe.finetune else recipe.data
        known = {**self.sizes, **sizes}
        return DataSchedule(
            BatchSchedule(recipe.train, recipe.data.seq_len, self.phases, self.step, self.row),
            self.mixture.then(self.row, data, sizes),
            recipe.data.languages or (),
            self.sizes if known == self.sizes else known,  # so that many restarts hold one copy
        )


class DataSchedule(NamedTuple):
    batches: BatchSchedule
    mixture: MixtureSchedule
    languages: tuple[str, ...]
    sizes: Mapping[str, int]

    def until(self, step: int, skipped_through: int | None = None) -> DataState:
        """With `skipped_through`, the rows of the steps up to that one count as drawn too."""
        row, mixture = self.batches.rows(step + 1).start, self.mixture
        if skipped_through:
            mixture = mixture.skipping(row, self.batches.rows(skipped_through).stop)
        phases = tuple(phase for phase in self.batches.phases if phase.first_step <= step)
        return DataState(phases, step, row, mixture, self.languages, self.sizes)

    def new_data(self) -> set[int]:
        """For each change of mixture, the steps with its first row and with its first whole batch."""
        batches, steps = self.batches, set()
        for row in self.mixture.changes():
            step = batches.first_step_with((row + 1) * batches.seq_len)
            steps |= {step, step + (batches.rows(step).start < row)}
        return steps
