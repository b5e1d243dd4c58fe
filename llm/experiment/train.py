"""Starting or resuming a run. Every host goes through all of it, and the lead does the writing."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from llm import failures, hosts, storage, values
from llm.errors import Diverged, Preempted, UserError
from llm.experiment import recovery, runtime, settings, tracking
from llm.experiment import run as runs
from llm.experiment.build import describe
from llm.experiment.changes import changes_loss, check_checkpoints, check_hosts_agree, check_resumable
from llm.experiment.course import History, Past
from llm.experiment.inputs import Opened
from llm.experiment.recipe import Recipe, without_secrets
from llm.experiment.recovery import Rewind, saved_steps
from llm.experiment.retention import RunCheckpoints
from llm.experiment.tasks import open_tasks
from llm.experiment.tuning import FineTuning
from llm.experiment.work import Pretraining, Work
from llm.hosts import watchdog
from llm.hosts.vote import AnyHost
from llm.objectives.base import Objective
from llm.objectives.config import ObjectiveConfig
from llm.training.divergence import DivergenceMonitor, Health
from llm.training.hardware import peak_flops
from llm.training.interrupt import deferred_signals
from llm.training.loop import Evaluation, Loop
from llm.training.metrics import MetricsLog, MirroredLog, Record
from llm.training.schedule import warmup_tokens
from llm.training.state import TrainState, fresh_state
from llm.training.trace import Trace
from llm.training.trainer import Trainer
from llm.types import Params

log = logging.getLogger(__name__)


def train(
    recipe: Recipe,
    out: str | os.PathLike[str],
    *,
    until: int | None = None,
    on_log: Callable[[dict[str, Any]], None] | None = None,
    objective: type[Objective] | None = None,
) -> None:
    """Starts or resumes the run in `out`, and returns once its last step, or `until`, is saved.

    `on_log` gets each line of `metrics.jsonl` as a dict. `objective` takes the place of the recipe's.
    After SIGTERM or Ctrl-C, saves and raises `Preempted`.
    """
    until = None if until is None else values.argument(int, "until", until)
    if objective:
        if recipe.finetune:
            raise UserError("A recipe that fine-tunes takes no objective. Use init_from with corpora.")
        kept = recipe.objective.model_dump(include={"z_loss", "label_smoothing"})
        recipe = recipe.replace(objective=ObjectiveConfig(kind="custom", **kept))
    tracking.check_installed(recipe)
    with failures.explained(str(out)), deferred_signals() as interrupted, contextlib.ExitStack() as stack:
        hosts.start(interrupted)
        watchdog.listen()
        stall = recipe.faults.stall_seconds
        stack.enter_context(
            watchdog.armed(watchdog.STALL_SECONDS * (hosts.count() > 1) if stall is None else stall)
        )
        folder = runs.writable(out)
        check_lock = stack.enter_context(runs.claim(folder)) if hosts.is_lead() else lambda: None
        job = _Job(recipe, folder, until, on_log or (lambda record: None), objective, interrupted, check_lock)
        rewind = job.attempt(None)
        while rewind:
            rewind = job.attempt(rewind)


@dataclasses.dataclass
class _Job:
    recipe: Recipe
    folder: Path
    until: int | None
    on_log: Callable[[dict[str, Any]], None]
    objective: type[Objective] | None
    interrupted: Callable[[], bool]
    check_lock: Callable[[], None]

    def attempt(self, rewind: Rewind | None) -> Rewind | None:
        """Trains to the end, or until the run diverges and may go back."""
        folder, skipped_through = self.folder, rewind.skipped_through if rewind else None
        watchdog.doing("opening the run and its corpora")
        earlier = _as_the_lead_sees_it(folder)
        saved = saved_steps(folder)
        check_checkpoints(folder, earlier, saved)
        history = earlier.history(self.recipe) if earlier and saved else History()
        expected = rewind.to if rewind else max(saved, default=0)
        resumed = earlier if saved else None
        work = self._open(history.past(expected, skipped_through), resumed)
        watchdog.doing("comparing recipes with the other hosts")
        check_hosts_agree(work.inputs, self.until)
        if resumed:
            check_resumable(resumed, history, expected, work.inputs)
        if not (steps := _steps_to_train(work.inputs, folder, expected, self.until)):
            return None
        recipe = work.inputs.recipe
        tasks = open_tasks(recipe, None if resumed else work.inputs.tokenizer)

        watchdog.doing("setting up its devices")
        runtime.configure(on_all_hosts=True)
        mesh = settings.mesh_for(recipe)
        with jax.set_mesh(mesh), _explaining_out_of_memory():
            trainer = _trainer(work, mesh, steps[0], resumed)
            if resumed:
                done, state, notes = recovery.restore_newest(
                    resumed, history, saved, trainer.abstract_state, rewind
                )
            else:
                done, state, notes = 0, _first_state(trainer, work), {}
            if notes.get("best", {}).get("step") not in saved:  # a better one, now set aside, had replaced it
                notes.pop("best", None)
            if done != expected:
                work = self._open(history.past(done, skipped_through), resumed)
                steps = _steps_to_train(work.inputs, folder, done, self.until)
            evaluation = work.evaluation(trainer)
            run = self._record_start(earlier, work, trainer, done, skipped_through)
            return self._train(run, work, work.feeding(trainer), state, notes, steps, evaluation, tasks)

    def _record_start(
        self, earlier: runs.Run | None, work: Work, trainer: Trainer, done: int, skipped_through: int | None
    ) -> runs.Run:
        watchdog.doing("recording the start")
        if hosts.is_lead():
            self.check_lock()
            if earlier:
                recovery.keep_replaced_log(earlier, done, without_secrets(work.inputs.recipe))
            runs.record_start(
                self.folder,
                earlier,
                work.inputs,
                done,
                describe(trainer.mesh),
                skipped_through,
                work.store,
                settings.chosen(trainer),
                work.pretrained(),
            )
        run = _as_the_lead_sees_it(self.folder)
        assert run
        return run

    def _train(
        self,
        run: runs.Run,
        work: Work,
        trainer: Trainer,
        state: TrainState,
        notes: dict[str, Any],
        steps: range,
        evaluation: Evaluation,
        tasks: Callable[[runs.Run, Trainer, Params | None], Evaluation],
    ) -> Rewind | None:
        recipe, mesh, done = work.inputs.recipe, trainer.mesh, steps[0] - 1
        evaluates_first = bool(recipe.init_from and recipe.eval.every and not done)
        few_shot = tasks(run, trainer, None if evaluates_first else state.params)
        history, best = run.history(recipe), work.best(notes)
        monitor = _monitor(work, history, notes, steps)
        peak = recipe.log.peak_flops or peak_flops(jax.devices()[0].device_kind)
        checkpoints = RunCheckpoints(run, history, monitor, self.check_lock)
        try:
            with (
                tracking.tracked(run) as send,
                _finishing(checkpoints),
                _metrics(run, done, self.check_lock) as metrics,
            ):
                loop = Loop(
                    trainer=trainer,
                    evaluate=lambda params: evaluation(params) | few_shot(params),
                    checkpoints=checkpoints,
                    metrics=metrics,
                    monitor=monitor,
                    checkpoint=recipe.checkpoint,
                    eval_every=recipe.eval.every,
                    log_every=recipe.log.every,
                    peak_flops=peak and peak * mesh.size,
                    interrupted=AnyHost(self.interrupted, mesh) if hosts.count() > 1 else self.interrupted,
                    on_log=functools.partial(_report, send, self.on_log),
                    trace=Trace(run.folder, recipe.log.trace_steps),
                    best=best,
                )
                first = loop.evaluate_start(state.params) if evaluates_first else {}
                if any(key.startswith("eval/") for key in first):
                    send(first)
                loop.run(state, steps)
        except Diverged as error:
            if hosts.is_lead():
                self.check_lock()
                recovery.record_divergence(run, monitor.trouble)
            return recovery.plan_rewind(run, recipe.faults, error, monitor.trouble)
        log.info("Saved step %d in %s.", steps[-1], run.folder)
        if best and best.values:
            metric = best.metric.rpartition("/")[2]
            log.info(
                "The folder opens at the best step, %d, with %s %.4f.", best.step, metric, best.values[0]
            )
        return None

    def _open(self, past: Past, resumed: runs.Run | None) -> Work:
        recipe = resumed.continued_by(self.recipe) if resumed else self.recipe
        recipe = recipe.replace(train=recipe.train.pinned())
        if recipe.finetune:
            return FineTuning(recipe, past, resumed)
        return Pretraining(recipe, past, self.objective, resumed)


def _as_the_lead_sees_it(folder: Path) -> runs.Run | None:
    """A host with a folder of its own would save its parts of each checkpoint where no other looks."""

    def started(run: runs.Run | None) -> float | None:
        return run.record.starts[-1].time if run else None

    run = runs.find_run(str(folder))
    if started(run) != (wanted := hosts.from_lead(started(run))):
        (run,) = hosts.once_visible(
            lambda: [again] if started(again := runs.find_run(str(folder))) == wanted else None,
            f"{folder} on {hosts.name()} is not the folder that host 0 sees. Give an --out on a file "
            "system that all hosts share, or on gs://.",
        )
    hosts.gather()
    return run


def _report(send: Callable[[Record], None], on_log: Callable[[Record], None], record: Record) -> None:
    send(record)
    on_log(record)


def _monitor(work: Work, history: History, notes: dict[str, Any], steps: range) -> DivergenceMonitor:
    recipe, course, done = work.inputs.recipe, work.inputs.course, steps[0] - 1
    new_data = course.new_data()
    if done and changes_loss(history.leg(done).start.recipe, recipe):
        new_data.add(steps[0])
    health = Health.saved_at(done, notes.get("health", {}))
    untrained = work.untrained_loss()
    return DivergenceMonitor(recipe.faults, health, steps, course.timeline.steps, untrained, new_data)


@contextlib.contextmanager
def _finishing(checkpoints: RunCheckpoints) -> Iterator[None]:
    """Waits for the last save, except on a host that has failed alone: the others may never finish it."""
    together = False
    try:
        yield
        together = True
    except (Preempted, Diverged):
        together = True
        raise
    finally:
        if together or hosts.count() == 1:
            watchdog.doing("finishing the last save")
            checkpoints.close(prune=together)
            hosts.gather()


@contextlib.contextmanager
def _metrics(run: runs.Run, done: int, check_lock: Callable[[], None]) -> Iterator[MetricsLog | None]:
    if not hosts.is_lead():
        yield None
        return
    kept = done or -1  # a run that starts afresh evaluates step 0 again
    remote = storage.is_remote(run.folder)
    opened = MirroredLog(run.folder, kept, check_lock) if remote else MetricsLog(run.folder, kept)
    with contextlib.closing(opened):
        yield opened


def _steps_to_train(inputs: Opened, folder: Path, done: int, until: int | None) -> range:
    timeline = inputs.course.timeline
    total = timeline.steps
    if until is not None and until < 1:
        raise UserError(f"Steps count from 1, so the run cannot stop at {until}.")
    if done > total:
        raise UserError(f"{folder} is at step {done}, past this recipe's {total} steps. Raise train.steps.")
    if (warmup := warmup_tokens(inputs.recipe.schedule, timeline)) > timeline.tokens(total):
        log.warning(
            "The run ends before its warm-up of %s tokens does; see schedule.warmup_fraction.",
            f"{warmup:,.0f}",
        )
    steps = range(done + 1, min(total, until or total) + 1)
    if steps:
        log.info("%s steps %d to %d of %d.", "Resuming:" if done else "Training", steps[0], steps[-1], total)
    else:
        log.info("%s is already at step %d of %d; there is nothing to do.", folder, done, total)
    return steps


def _trainer(work: Work, mesh: jax.sharding.Mesh, step: int, resumed: runs.Run | None) -> Trainer:
    def make(recipe: Recipe) -> Trainer:
        return work.feeding(work.trainer(recipe, mesh))

    earlier = resumed.record.starts[-1] if resumed else None
    trainer = settings.fitted(work.inputs.recipe, mesh, make, work.workload, step, earlier)
    settings.explain_padding(trainer, step)
    return trainer


def _first_state(trainer: Trainer, work: Work) -> TrainState:
    watchdog.doing("making the first weights")
    abstract, recipe = trainer.abstract_state, work.inputs.recipe
    donor = work.donor(abstract.params)
    state = fresh_state(trainer.objective, recipe.optimizer, abstract, recipe.train.seed)
    return state._replace(params=donor.overlay(state.params)) if donor else state


@contextlib.contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise settings.out_of_memory(str(error).splitlines()[0]) from None
