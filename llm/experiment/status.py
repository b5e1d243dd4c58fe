"""The state of a run, from its folder."""

from pathlib import Path
from typing import Literal, NamedTuple

from llm import lock
from llm.checkpoint_files import saved_steps
from llm.experiment.run import Run, is_run
from llm.training.metrics import last_logged_step, newest_first


class Status(NamedTuple):
    state: Literal["running", "stopped", "finished", "diverged"]
    step: int
    """The last that was logged. Of a run that has stopped or finished, the last that was saved."""
    steps: int | None
    """Unknown until the first start is recorded."""
    loss: float | None
    """The training loss last logged, up to `step`."""
    saved_step: int
    """Where the run would resume, or 0."""
    checkpoints: list[int]


def status(folder: Path) -> Status:
    running = lock.is_held(folder)
    if running and not is_run(folder):
        return Status("running", 0, None, None, 0, [])
    run = Run(folder)
    steps = run.history(run.recipe).timeline.steps
    saved = saved_steps(run.checkpoints)
    newest = max(saved, default=0)
    state: Literal["running", "stopped", "finished", "diverged"]
    if running or run.record.starts[-1].diverged:
        state, step = "running" if running else "diverged", max(newest, last_logged_step(folder))
    else:
        state, step = "finished" if newest >= steps else "stopped", newest
    losses = (line["loss"] for line in newest_first(folder) if "loss" in line and line["step"] <= step)
    return Status(state, step, steps, next(losses, None), newest, saved)
