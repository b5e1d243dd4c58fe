"""Which rows each step takes, and at what learning rate. Plain arithmetic on the host, counted in tokens."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from llm.training.config import ScheduleConfig, TrainConfig


class Phase(NamedTuple):
    """A stretch of steps with one batch size."""

    first_step: int
    first_row: int
    batch_size: int


class Timeline:
    """Steps count from 1, and rows from 0. `config` decides what follows `done` steps of `rows` rows."""

    def __init__(
        self, config: TrainConfig, seq_len: int, past: Sequence[Phase] = (), done: int = 0, rows: int = 0
    ) -> None:
        self.seq_len = seq_len
        later = _phases(config, seq_len, done + 1, rows)
        if past and past[-1].batch_size == later[0].batch_size:  # or each restart would add a phase
            del later[0]
        self.phases = [*past, *later]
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


def warmup_tokens(config: ScheduleConfig, timeline: Timeline) -> float:
    if config.warmup_fraction:
        return config.warmup_fraction * timeline.tokens(timeline.steps)
    return config.warmup_tokens or timeline.tokens(config.warmup_steps or 0)


def rate_factor(config: ScheduleConfig, timeline: Timeline, step: int) -> float:
    """The share of the peak learning rate, at the tokens trained once the step is done."""
    tokens, total, warmup = (
        timeline.tokens(step),
        timeline.tokens(timeline.steps),
        warmup_tokens(config, timeline),
    )
    if tokens <= warmup:
        return tokens / warmup
    if config.kind == "constant":
        return 1.0
    if config.kind == "inverse_sqrt":
        return min(
            1.0, math.sqrt(max(1, config.hold_steps, timeline.first_step_with(math.ceil(warmup))) / step)
        )
    length = config.decay_tokens or (config.decay_fraction or 0) * total
    if config.kind == "wsd":
        start, end = max(warmup, total - (length or total / 5)), float(total)
    else:
        start, end = warmup, warmup + length if length else total
    done = min(1.0, max(0.0, (tokens - start) / (end - start)))
    left = (1 + math.cos(math.pi * done)) / 2 if config.kind == "cosine" else 1 - done
    return config.final_fraction + (1 - config.final_fraction) * left
