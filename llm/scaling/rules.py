"""A recipe at another size and length. Each rule starts from the recipe's own values.

Porian et al. 2024 trace Kaplan's exponent to three errors: FLOPs without the output layer, a warm-up that
is too long for small models, and one learning rate, batch and beta2 for all sizes.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from llm import schema
from llm.errors import UserError
from llm.experiment.plan import Counts, count
from llm.experiment.recipe import Recipe, timeline
from llm.scaling import shapes
from llm.scaling.config import SweepConfig

_RATE_POWER = -0.36  # their fit
_SMALL_BATCH, _SMALL_BATCH_BETA2 = 192 * 2048, 0.99
_LONGEST_WARMUP = 0.2
_EVALUATIONS = 8
_AUTO_UNIT = 32  # of larger batches, so that `auto` has microbatches to choose from

_counted: dict[str, Counts] = {}


def counts(recipe: Recipe) -> Counts:
    """Counting traces the model, and many runs share one."""
    shape: Any = {"model": True, "objective": True, "data": {"seq_len", "target_len"}}
    if (key := recipe.model_dump_json(include=shape)) not in _counted:
        _counted[key] = count(recipe)
    return _counted[key]


def length(recipe: Recipe) -> int:
    return timeline(recipe).tokens(timeline(recipe).steps)


def token_flops(recipe: Recipe) -> float:
    return counts(recipe).dense_row_flops / recipe.data.seq_len


@dataclasses.dataclass(frozen=True)
class Rules:
    base: Recipe
    config: SweepConfig
    fixed: Collection[str] = ()
    """Dotted keys that the grid has set."""

    @property
    def _tensor(self) -> int:
        return max(1, self.base.mesh.tensor)

    def ladder(self) -> list[int]:
        return sorted(self.config.widths or shapes.ladder(self.base.model, self._tensor))

    def width_step(self) -> int:
        return shapes.width_step(self.base.model, self._tensor)

    def shaped(self, width: int) -> Recipe:
        """Only the model changes."""
        base = self.base
        if base.init_from and width != base.model.width:
            raise UserError("A model that starts from init_from has one width. Sweep its tokens, or a grid.")
        model = shapes.resized(base.model, width, self.config.depth_power, self._tensor)
        if not (model.mup or model.init == "fan_in" or self._keeps("model.init_std")):
            model = model.replace(init_std=_rounded(model.init_std * (base.model.width / width) ** 0.5))
        return schema.overlay(base.replace(model=model), self._fixed_shape(), {}, f"At width {width}")

    def _fixed_shape(self) -> dict[schema.Key, Any]:
        model = schema.flatten(self.base.model.model_dump(), "model.")
        return {tuple(key.split(".")): model[key] for key in self.fixed if key in model}

    def recipe(self, width: int, tokens: float, anchor: Recipe | None = None) -> Recipe:
        """The learning rate and the batch start from those of `anchor`, by default the base."""
        shaped, anchor = self.shaped(width), anchor or self.base
        size, total = counts(shaped).parameters, length(self.base)
        growth = size / counts(anchor).parameters
        # Branches share their first steps, so their batch cannot depend on their length.
        batch = self._batch(anchor, growth if shaped.schedule.kind == "wsd" else tokens / length(anchor))
        step_tokens = batch * shaped.data.seq_len
        steps = max(1, round(tokens / step_tokens))
        tokens = steps * step_tokens

        rules: dict[str, Any] = {"train.steps": steps, "train.ramp": None, "train.stages": None}
        rules["train.batch_size"] = batch
        power = self.config.learning_rate_power
        power = (0 if shaped.model.mup else _RATE_POWER) if power is None else power
        rules["optimizer.learning_rate"] = _rounded(anchor.optimizer.learning_rate * growth**power)
        if step_tokens <= _SMALL_BATCH and "beta2" not in shaped.optimizer.unread(shaped.optimizer.kind):
            rules["optimizer.beta2"] = max(shaped.optimizer.beta2, _SMALL_BATCH_BETA2)
        if not any(f"schedule.warmup_{unit}" in self.fixed for unit in ("tokens", "steps", "fraction")):
            rules["schedule.warmup_tokens"] = min(size, round(_LONGEST_WARMUP * tokens))
        if decay := shaped.schedule.decay_tokens:
            rules["schedule.decay_tokens"] = max(1, round(decay * tokens / total))
        schedules: dict[tuple[str, ...], Any] = {}
        for name, corpus in shaped.data.corpora.items():
            if corpus.schedule:
                turns = {max(1, round(at * tokens / total)): weight for at, weight in corpus.schedule}
                schedules["data", "corpora", name, "schedule"] = [*turns.items()]
        shaped = schema.overlay(shaped, schedules, {}, "The corpora's schedules") if schedules else shaped
        rules["eval.every"] = -(-steps // _EVALUATIONS)
        values = {tuple(key.split(".")): value for key, value in rules.items() if not self._keeps(key)}
        return schema.overlay(shaped, values, {}, f"At width {width} and {tokens:,} tokens")

    def _batch(self, anchor: Recipe, growth: float) -> int:
        train, mesh = self.base.train, self.base.mesh
        if self._keeps("train.batch_size"):
            return train.batch_size
        wanted = anchor.train.batch_size * growth**self.config.batch_power
        ways = math.prod(size for size in (mesh.data, mesh.fsdp) if isinstance(size, int) and size > 0)
        unit = (
            math.gcd(train.batch_size, _AUTO_UNIT)
            if train.microbatch_size == "auto"
            else train.microbatch_size
        )
        smallest = min(unit or train.batch_size, train.batch_size)
        multiple = self.config.batch_multiple or math.lcm(math.gcd(smallest, 8), ways)
        batch = shapes.nearest_multiple(wanted, multiple)
        if unit and batch > unit:
            return shapes.nearest_multiple(wanted, math.lcm(unit, multiple))
        return batch

    def _keeps(self, key: str) -> bool:
        return schema.is_within(key, (*self.config.keep, *self.fixed))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
