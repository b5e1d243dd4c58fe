"""A recipe's data as it will be, or a run's as it was, without training."""

import functools
import os
from collections.abc import Iterator, Sequence

from llm.api import load_recipe
from llm.checkpoint.files import saved_steps
from llm.config import loader
from llm.config.recipe import RECIPE_FILE
from llm.errors import UserError
from llm.pretrained.template import open_run_inputs
from llm.training.inputs import Inputs, Share, describe_mixture
from llm.training.resume import other_rows
from llm.training.run_dir import Run, find_run


def _run(source: str) -> Run | None:
    folder, name = os.path.split(source)
    if source in loader.bundled_recipes():
        return None
    return find_run(folder if name == RECIPE_FILE else source)


def inputs_by_step(source: str, overrides: Sequence[str], steps: range) -> Iterator[tuple[int, Inputs]]:
    """For a run, with the recipe and corpora that each step had. Overrides say where corpora have moved."""
    recipe, run = load_recipe(source, overrides), _run(source)
    if not run:
        inputs = open_run_inputs(recipe)
        yield from ((step, inputs) for step in steps)
        return
    history = run.history(recipe)

    @functools.lru_cache(1)
    def opened(first_step: int) -> Inputs:
        start, data_state, _ = segment = history.segment(first_step)
        inputs = open_run_inputs(
            recipe if segment is history.segments[-1] else run.located(start, recipe), data_state, run
        )
        if difference := other_rows(start, inputs):
            raise UserError(f"These would not be the rows that {source} trained on: {'; '.join(difference)}")
        return inputs

    yield from ((step, opened(history.segment(step).start.step + 1)) for step in steps)


def whole_mixture(source: str, overrides: Sequence[str]) -> dict[str, Share]:
    """For a run, over all its starts. Overrides count from its newest checkpoint, as in training."""
    recipe, run = load_recipe(source, overrides), _run(source)
    if not run:
        return describe_mixture(recipe)
    step = run.record.starts[-1].step
    if overrides:
        step = max(saved_steps(run.checkpoints), default=0)
    return describe_mixture(recipe, run.history(recipe).data_state(step))
