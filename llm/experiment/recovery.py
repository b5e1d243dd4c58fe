"""Going back: past a damaged checkpoint, or to before a divergence. Nothing is deleted."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llm import checkpoint, hosts, storage
from llm.errors import Diverged, UserError
from llm.experiment.changes import check_data_position
from llm.experiment.course import History
from llm.experiment.recipe import Recipe
from llm.experiment.run import CHECKPOINTS, RECORD, SET_ASIDE, Run
from llm.hosts.watchdog import doing
from llm.training.config import FaultConfig
from llm.training.divergence import rewind_target
from llm.training.metrics import METRICS, last_logged_step
from llm.training.state import TrainState

log = logging.getLogger(__name__)


class Rewind(NamedTuple):
    to: int
    skipped_through: int


def saved_steps(folder: Path) -> list[int]:
    """A run's checkpoints. The lead lists them for all, which in a bucket takes a request for each."""
    return hosts.from_lead(checkpoint.saved_steps(folder / CHECKPOINTS) if hosts.is_lead() else None)


def record_divergence(run: Run, trouble: range) -> None:
    """Sets aside the checkpoints whose weights gave the bad losses, so that no start or reader takes them."""
    saved = checkpoint.saved_steps(run.checkpoints)
    bad = [step for step in saved if step + 1 >= trouble[0]]
    *earlier, start = run.record.starts
    run.update(
        saved=max(set(saved) - set(bad), default=0),
        starts=[*earlier, start.model_copy(update={"diverged": trouble[-1]})],
    )
    if bad:
        folder = _set_aside(run, bad)
        log.warning("The checkpoints from step %d on had blown up, and are set aside in %s.", bad[0], folder)


def plan_rewind(run: Run, config: FaultConfig, error: Diverged, trouble: range) -> Rewind:
    """Raises `Diverged`, with advice, if the run may not or cannot go back."""
    saved = saved_steps(run.folder)
    target = rewind_target(saved, trouble, config.rewind_steps)
    if target is None:
        advice = "There is no checkpoint before it. Lower the learning rate, or lengthen the warm-up."
    elif run.rewinds >= config.rewinds:
        advice = (
            f"The next start goes on from step {saved[-1]}; a lower learning rate may help. Set "
            f"faults.rewinds={run.rewinds + 1} to go back to step {target} and skip the rows since."
        )
    else:
        log.warning("%s Rewind %d of %d.", error, run.rewinds + 1, config.rewinds)
        return Rewind(target, trouble[-1])
    raise Diverged(f"{error} {advice} If such a loss is expected, raise faults.spike.") from None


def restore_newest(
    run: Run, history: History, saved: Sequence[int], like: TrainState, rewind: Rewind | None
) -> tuple[int, TrainState, dict[str, Any]]:
    """From the newest checkpoint that can be read. With its notes. Only then are the later ones set aside."""
    damaged: dict[int, str] = {}
    for step in reversed([step for step in saved if not rewind or step <= rewind.to]):
        doing(f"restoring step {step}")
        try:
            state = TrainState(
                *(checkpoint.restore(run.checkpoints, step, *x) for x in like._asdict().items())
            )
            break
        except checkpoint.Unreadable as error:
            damaged[step] = error.what
    else:
        raise UserError(
            "\n".join(damaged.values())
            + f"\nNo checkpoint of {run.folder} can be restored; all are left as they "
            "are. Restore one from a copy."
        )
    notes = checkpoint.read_notes(run.checkpoints, step)
    check_data_position(run, history, step, notes)
    doing("setting later checkpoints aside")
    if hosts.is_lead() and (damaged or rewind):
        folder = _set_aside(run, [later for later in saved if later > step])
        for later, what in damaged.items():
            log.warning("%s\nIt is set aside as %s, and an earlier one is used.", what, folder / str(later))
    if rewind:
        log.warning(
            "The run goes back to step %d, and skips the rows of steps %d to %d.",
            step,
            step + 1,
            rewind.skipped_through,
        )
    return step, state, notes


def keep_replaced_log(run: Run, step: int, recipe: Recipe) -> None:
    """A start from `step` drops the log's later lines. Those that it would not write again are set aside."""
    starts = run.record.starts
    first = max((n for n, start in enumerate(starts) if start.step <= step), default=0)
    if all(start.recipe.replace(tokenizer=recipe.tokenizer) == recipe for start in starts[first:]):
        return
    last = last_logged_step(run.folder)
    if last > step:
        log.info("The log of steps %d to %d is kept in %s.", step + 1, last, _set_aside(run, ()))


def _set_aside(run: Run, steps: Sequence[int]) -> Path:
    """Moves checkpoints to a folder named after the last start, with copies of the log and `run.json`."""
    start = run.record.starts[-1]
    began = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(start.time))
    folder = run.folder / SET_ASIDE / f"start-{len(run.record.starts)}-{began}"
    storage.make_folder(folder)
    for name in storage.sizes(run.folder).keys() & {METRICS, RECORD}:
        storage.write(folder / name, storage.read(run.folder / name))
    taken = storage.sizes(folder)
    for step in reversed(steps):
        name = f"{step}.{len(taken)}" if str(step) in taken else str(step)  # as when one was copied back
        checkpoint.move(run.checkpoints / str(step), folder / name)
    return folder
