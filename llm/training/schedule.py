"""The learning rate schedule: warm-up, then a decay. It is computed on the host, and counted in tokens."""

import math

from llm.config.training import ScheduleConfig
from llm.data.schedule import BatchSchedule


def warmup_tokens(config: ScheduleConfig, batches: BatchSchedule) -> float:
    if config.warmup_fraction:
        return config.warmup_fraction * batches.tokens(batches.steps)
    return config.warmup_tokens or batches.tokens(config.warmup_steps or 0)


def rate_factor(config: ScheduleConfig, batches: BatchSchedule, step: int) -> float:
    """The share of the peak learning rate, at the tokens trained once the step is done."""
    tokens = batches.tokens(step)
    total = batches.tokens(batches.steps)
    warmup = warmup_tokens(config, batches)
    if tokens <= warmup:
        return tokens / warmup
    if config.kind == "constant":
        return 1.0
    if config.kind == "inverse_sqrt":
        last_at_peak = max(1, config.hold_steps, batches.first_step_with(math.ceil(warmup)))
        return min(1.0, math.sqrt(last_at_peak / step))

    decay = config.decay_tokens or (config.decay_fraction or 0) * total
    if config.kind == "wsd":  # warm-up, stable, decay
        start = max(warmup, total - (decay or total / 5))
        end = float(total)
    else:
        start = warmup
        end = warmup + decay if decay else total
    progress = min(1.0, max(0.0, (tokens - start) / (end - start)))
    left = (1 + math.cos(math.pi * progress)) / 2 if config.kind == "cosine" else 1 - progress
    return config.final_fraction + (1 - config.final_fraction) * left
