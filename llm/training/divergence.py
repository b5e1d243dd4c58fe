"""Divergence detection: tells a loss that has blown up from noise, and from a loss spike that passes."""

import dataclasses
import logging
import math
from collections.abc import Collection, Mapping
from typing import Any, Self

from llm.config.training import FaultConfig
from llm.errors import Diverged

log = logging.getLogger(__name__)


_WINDOW = 50  # steps, in the running means
_TRUSTED = 64  # sequences, before a mean of the loss counts as a level
_LEAST_LEVEL = 1.0  # near 0, as late in fine-tuning, a ratio of losses means nothing
_NOISE = 6  # times the usual change from step to step, which a spike must also exceed
_HEALTHY = 0.2  # of the way from the level to a spike
_SPIKE_PATIENCE = 10  # times `patience`, for a spike that leaves the model better than an untrained one
_LAST_STEPS = 5  # since a spike began, for it to count at the end of the run


@dataclasses.dataclass
class Health:
    """The monitor's state. It is saved with each checkpoint, so that a restart changes no verdict."""

    skipped_steps: int = 0
    bad_in_a_row: int = 0
    healthy_step: int = 0
    """The last step whose loss was near the level. The weights saved before it are healthy."""
    spike_step: int = 0
    """The first step of a spike after which no step has been healthy, or 0."""
    untrained_loss: float = 0.0
    """No healthy model does much worse on this data."""
    level: float | None = None
    """The lowest `usual_loss` so far."""
    level_noise: float = 0.0
    """`noise` at that time."""
    # Since the data or the objective last changed:
    steps: int = 0
    sequences: int = 0
    last_loss: float = 0.0
    usual_loss: float | None = None
    """The running mean of the loss."""
    noise: float = 0.0
    """The running mean of its absolute change from step to step."""

    @classmethod
    def saved_at(cls, step: int, stored: Mapping[str, Any]) -> Self:
        """Before run format 3, a checkpoint had only the two counts and `usual_loss`."""
        healthy = step + 1 if step and stored.get("bad_in_a_row", 0) < 2 else 0
        return cls(**{"healthy_step": healthy, "level": stored.get("usual_loss"), **stored})


@dataclasses.dataclass
class DivergenceMonitor:
    """Compares each loss with the lowest running mean so far, so a slow rise counts as a sudden one does."""

    config: FaultConfig
    health: Health
    steps: range
    """Those of this launch."""
    total_steps: int
    untrained_loss: float
    """Such as the logarithm of the vocabulary's size."""
    new_data: Collection[int] = ()
    """Steps at which the mixture or the objective changes, and so the loss may."""
    trouble: range = range(0)
    """The bad steps, once it has raised."""

    def update(self, step: int, loss: float, norm: float, sequences: int) -> bool:
        """Whether the step was good. Raises `Diverged`."""
        health = self.health
        finite = math.isfinite(loss) and math.isfinite(norm)
        if step in self.new_data and not self.suspects_divergence:
            health.level, health.noise = None, 0.0
            health.steps = health.sequences = health.spike_step = 0
        if finite and not (health.steps or health.bad_in_a_row):  # no update on this data has had an effect
            health.untrained_loss = max(health.untrained_loss, loss)
        level, limit = self._level_and_limit()
        good = finite and loss <= limit
        if finite:
            self._average(loss, sequences, good)
        else:
            health.skipped_steps += 1
            log.warning("Step %d has loss %g and gradient norm %g, and is skipped.", step, loss, norm)

        if good and self.suspects_divergence:
            log.info("The loss is back at %.3f, after %d bad steps.", loss, health.bad_in_a_row)
        health.bad_in_a_row = 0 if good else health.bad_in_a_row + 1
        if good and loss <= level + _HEALTHY * (limit - level):
            health.healthy_step, health.spike_step = step, 0
        if health.bad_in_a_row == 2:
            health.spike_step = health.spike_step or step - 1
            if finite:
                log.warning("Loss spike: step %d has loss %.3f, where %.3f was usual.", step, loss, level)

        if first := self._diverged_since(step, sequences, not finite or loss > self._ceiling):
            self.trouble = range(first, step + 1)
            raise Diverged(
                f"The run has diverged since step {first}. Step {step} has loss {loss:g} and gradient norm "
                f"{norm:g}, and was not saved."
            )
        return good

    @property
    def suspects_divergence(self) -> bool:
        """While it does, a save could push out the checkpoints to go back to."""
        return self.health.bad_in_a_row > 1

    def stop(self, step: int) -> None:
        """No later loss will vouch for the weights of this last step, so the ones just before it do.

        Not after a single step: its loss is that of the weights before a change of settings.
        """
        health = self.health
        calm = not (health.bad_in_a_row or health.spike_step) and step - health.healthy_step < _LAST_STEPS
        if calm and step > self.steps[0]:
            health.healthy_step = step + 1

    @property
    def _ceiling(self) -> float:
        return max(self.untrained_loss, self.health.untrained_loss, _LEAST_LEVEL)

    def _level_and_limit(self) -> tuple[float, float]:
        """The usual loss, and the one above which a step is bad."""
        health, spike, ceiling = self.health, self.config.spike, self._ceiling
        if health.level is None:
            return ceiling, spike * ceiling
        level = min(max(health.level, _LEAST_LEVEL), ceiling)
        return level, min(max(spike * level, level + _NOISE * health.level_noise), spike * ceiling)

    def _average(self, loss: float, sequences: int, good: bool) -> None:
        health = self.health
        if health.steps:
            health.noise += (abs(loss - health.last_loss) - health.noise) / min(health.steps, _WINDOW)
        health.steps += 1
        health.sequences += sequences
        health.last_loss = loss
        usual = health.usual_loss or 0.0
        health.usual_loss = usual + (loss - usual) / min(health.steps, _WINDOW)
        lower = health.level is None or health.usual_loss < health.level
        if good and lower and health.sequences >= _TRUSTED:
            health.level, health.level_noise = health.usual_loss, health.noise

    def _diverged_since(self, step: int, sequences: int, worse_than_untrained: bool) -> int | None:
        """The first bad step of a divergence. Less is enough at the end, with no time left to recover."""
        health, patience = self.health, self.config.patience
        if worse_than_untrained and step == self.steps[-1]:
            patience = min(patience, 2)
        elif not (worse_than_untrained or self.config.rewinds):
            patience *= _SPIKE_PATIENCE
        if health.bad_in_a_row >= patience:
            return step + 1 - health.bad_in_a_row
        enough = max(_LAST_STEPS, _TRUSTED / sequences)
        if step == self.total_steps and 0 < health.spike_step <= step + 1 - enough:
            return health.spike_step
        return None


def rewind_target(saved: Collection[int], trouble: range, margin: int) -> int | None:
    """The checkpoint nearest to `margin` steps before the trouble."""
    earlier = [step for step in sorted(saved) if step < trouble[0]]
    return min(earlier, key=lambda step: abs(trouble[0] - margin - step), default=None)
