"""The data schedule: which samples each step trains on, through every change of batch size and mixture.

    BatchSchedule    step -> positions. A list of `BatchPhase`s, each with one batch size.
    MixtureSchedule  position -> corpus. It is in `mixture.py`.
    DataSchedule     those two, for a whole run: its past, and the future that the current recipe gives.
    DataState        the past alone, at a checkpoint.

A run may resume with another recipe, which must change only what is still to come. So each launch takes the
`DataState` of its checkpoint, and extends it into a new `DataSchedule`. Neither is stored: replaying the
launches in `run.json` gives both, which makes this arithmetic part of the run format.

Steps count from 1, and positions from 0.
"""

import bisect
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from llm.config.data import CorpusConfig
from llm.config.recipe import Recipe
from llm.config.training import TrainConfig
from llm.data.mixture import MixtureSchedule

FINETUNE_CORPUS = "train"  # the name of fine-tuning's one corpus, which is its examples


class BatchPhase(NamedTuple):
    """Consecutive steps with one global batch size. It lasts until the next phase."""

    first_step: int
    first_position: int
    batch_size: int


class BatchSchedule:
    """The global batch size of every step, with batch size warmup, and so the positions that it takes."""

    def __init__(
        self,
        config: TrainConfig,
        seq_len: int,
        past_phases: Sequence[BatchPhase] = (),
        steps_done: int = 0,
        samples_done: int = 0,
    ) -> None:
        """`config` decides the steps after `steps_done`, and `past_phases` those up to it."""
        self.seq_len = seq_len
        future = _phases_from(config, seq_len, steps_done + 1, samples_done)
        if past_phases and past_phases[-1].batch_size == future[0].batch_size:
            del future[0]  # or each restart would add a phase
        self.phases = [*past_phases, *future]
        self.steps = config.steps or self.first_step_with(config.tokens or 0)
        """The run's last step."""

    def positions(self, step: int) -> range:
        """The positions of a step's samples."""
        phase = self.phases[bisect.bisect_right(self.phases, step, key=lambda phase: phase.first_step) - 1]
        first = phase.first_position + (step - phase.first_step) * phase.batch_size
        return range(first, first + phase.batch_size)

    def tokens(self, step: int) -> int:
        """Tokens trained on once `step` is done."""
        return self.positions(step + 1).start * self.seq_len

    def first_step_with(self, tokens: int) -> int:
        """The inverse of `tokens`, rounded up."""
        return bisect.bisect_left(range(tokens + 1), tokens, key=self.tokens)

    def padding(self, microbatch: int) -> float:
        """The sequences that the run computes for each that it trains on: steps fill whole microbatches."""
        ends = [phase.first_step for phase in self.phases[1:]] + [self.steps + 1]
        computed = trained = 0
        for phase, end in zip(self.phases, ends, strict=True):
            steps = max(0, min(end, self.steps + 1) - phase.first_step)
            computed += steps * math.ceil(phase.batch_size / microbatch) * microbatch
            trained += steps * phase.batch_size
        return computed / trained


def batch_schedule(recipe: Recipe) -> BatchSchedule:
    """The batch schedule of a new run. That of a resumed one is in its `DataSchedule`."""
    return BatchSchedule(recipe.train, recipe.data.seq_len)


def _phases_from(config: TrainConfig, seq_len: int, step: int, position: int) -> list[BatchPhase]:
    """What is left of `config.stages` or `config.ramp` at `position`, and then the full batch."""
    phases = []
    for size, until_tokens in config.stages or ():
        steps = _ceil_div(until_tokens - position * seq_len, size * seq_len)
        if steps > 0:
            phases.append(BatchPhase(step, position, size))
            step += steps
            position += steps * size

    full, ramp = config.batch_size, config.ramp
    while ramp and ramp.start < full:
        # The ideal size grows linearly with tokens. A phase lasts until that reaches the next whole unit.
        growth, unit = full - ramp.start, config.granularity
        ideal = ramp.start + growth * position * seq_len // ramp.tokens
        size = max(unit, ideal // unit * unit)
        if max(size, ideal) >= full:
            break
        phases.append(BatchPhase(step, position, size))
        next_position = _ceil_div((min(size + unit, full) - ramp.start) * ramp.tokens, growth * seq_len)
        steps = _ceil_div(next_position - position, size)
        step += steps
        position += steps * size
    return [*phases, BatchPhase(step, position, full)]


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class DataSchedule(NamedTuple):
    """The batch sizes and mixtures of a whole run, as one launch sees them."""

    batches: BatchSchedule
    mixture: MixtureSchedule
    languages: tuple[str, ...]
    """In the order of their ids."""
    sizes: Mapping[str, int]
    """The training tokens of every corpus that the run has had."""

    def until(self, step: int, skipped_through: int | None = None) -> "DataState":
        """The state once `step` is done.

        After a rewind from `skipped_through`, the samples of the steps up to that one count as drawn too.
        """
        position = self.batches.positions(step + 1).start
        mixture = self.mixture
        if skipped_through:
            mixture = mixture.with_skip(position, self.batches.positions(skipped_through).stop)
        phases = tuple(phase for phase in self.batches.phases if phase.first_step <= step)
        return DataState(phases, step, position, mixture, self.languages, self.sizes)

    def new_data(self) -> set[int]:
        """Where the loss may jump: the steps with a new mixture's first sample, and its first whole batch."""
        steps = set()
        for position in self.mixture.changes():
            step = self.batches.first_step_with((position + 1) * self.batches.seq_len)
            steps.add(step)
            if self.batches.positions(step).start < position:
                steps.add(step + 1)
        return steps


class DataState(NamedTuple):
    """The data loader's state at a checkpoint: a `DataSchedule`'s past. The default is that of a new run."""

    phases: tuple[BatchPhase, ...] = ()
    step: int = 0
    """The last that is done."""
    position: int = 0
    """Of the next sample."""
    mixture: MixtureSchedule = MixtureSchedule()
    languages: tuple[str, ...] = ()
    sizes: Mapping[str, int] = MappingProxyType({})

    def schedule_for(self, recipe: Recipe, sizes: Mapping[str, int]) -> DataSchedule:
        """This past, and the future that `recipe` gives. `sizes` has its corpora's training tokens."""
        data = (
            recipe.data.replace(corpora={FINETUNE_CORPUS: CorpusConfig()}) if recipe.finetune else recipe.data
        )
        all_sizes = {**self.sizes, **sizes}
        return DataSchedule(
            BatchSchedule(recipe.train, recipe.data.seq_len, self.phases, self.step, self.position),
            self.mixture.extended(self.position, data, sizes),
            recipe.data.languages or (),
            self.sizes if all_sizes == self.sizes else all_sizes,  # so that many launches hold one copy
        )
