"""Replays the data of a recipe as it will be, or of a run as it was, without training."""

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


def _find_run(source: str) -> Run | None:
    if source in loader.bundled_recipes():
        return None
    folder, name = os.path.split(source)
    return find_run(folder if name == RECIPE_FILE else source)


def inputs_by_step(source: str, overrides: Sequence[str], steps: range) -> Iterator[tuple[int, Inputs]]:
    """Each step's inputs. A run's are those that it had then; overrides say where corpora have moved."""
    recipe = load_recipe(source, overrides)
    run = _find_run(source)
    if not run:
        inputs = open_run_inputs(recipe)
        yield from ((step, inputs) for step in steps)
        return
    history = run.history(recipe)

    @functools.lru_cache(1)
    def segment_inputs(first_step: int) -> Inputs:
        segment = history.segment(first_step)
        launch, data_state, _ = segment
        then = recipe if segment is history.segments[-1] else run.located(launch, recipe)
        inputs = open_run_inputs(then, data_state, run)
        if difference := other_rows(launch, inputs):
            raise UserError(
                f"These would not be the samples that {source} trained on: " + "; ".join(difference)
            )
        return inputs

    for step in steps:
        yield step, segment_inputs(history.segment(step).launch.step + 1)


def mixture_shares(source: str, overrides: Sequence[str]) -> dict[str, Share]:
    """For a run, over all its launches. Overrides count from its newest checkpoint, as in training."""
    recipe = load_recipe(source, overrides)
    run = _find_run(source)
    if not run:
        return describe_mixture(recipe)
    step = run.record.starts[-1].step
    if overrides:
        step = max(saved_steps(run.checkpoints), default=0)
    return describe_mixture(recipe, run.history(recipe).data_state(step))
