"""The training loop. Every host runs it, and takes the same turns."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

import jax

from llm.errors import Preempted, first_few
from llm.hosts import memory
from llm.hosts.watchdog import doing
from llm.sharding import on_one_cpu
from llm.training.best import Best
from llm.training.config import CheckpointConfig
from llm.training.divergence import DivergenceMonitor
from llm.training.metrics import MetricsLog, Record
from llm.training.state import TrainState
from llm.training.throughput import Throughput
from llm.training.trace import Trace
from llm.training.trainer import Fed, Trainer
from llm.types import Array, Params

log = logging.getLogger(__name__)

Evaluation = Callable[[Params], dict[str, float]]


class Checkpoints(Protocol):
    def save(self, step: int, state: TrainState, notes: dict[str, Any]) -> None:
        """Returns once the arrays are copied off the devices."""

    def check(self) -> None:
        """Raises if the last save has failed."""


@dataclasses.dataclass
class Loop:
    trainer: Trainer
    evaluate: Evaluation
    checkpoints: Checkpoints
    metrics: MetricsLog | None
    """Only the lead has one."""
    monitor: DivergenceMonitor
    checkpoint: CheckpointConfig
    eval_every: int
    log_every: int
    peak_flops: float | None
    interrupted: Callable[[], bool]
    on_log: Callable[[Record], None]
    trace: Trace
    best: Best | None = None
    """With one, the best step is saved and kept."""

    def run(self, state: TrainState, steps: range) -> None:
        """Trains, and saves the last step that it finishes. Raises `Preempted` after a signal."""
        self.trainer.counts_flops = bool(self.metrics and self.peak_flops)
        started = time.perf_counter()
        train_step = self.trainer.compile(steps[0])
        if train_step is not self.trainer.compiled:
            log.info("Compiled in %.1f s.", time.perf_counter() - started)
        doing("waiting for the other hosts to compile")
        if self.interrupted():
            raise Preempted(f"Stopped before step {steps[0]}. Run the same command to go on.")

        throughput = Throughput(self.peak_flops)
        unread: tuple[Fed, dict[str, Array]] | None = None
        inline = on_one_cpu()  # a step then uses the host's memory, and is done when its call returns

        def devices_busy() -> bool:
            return unread is not None and not unread[1]["loss"].is_ready()

        with (
            contextlib.closing(self.trainer.prefetch(steps, devices_busy)) as batches,
            contextlib.closing(self.trace),
            memory.keeping_freed(inline) as tidy,
        ):
            for step in steps:
                doing(f"reading the rows of step {step}")
                fed = next(batches)
                throughput.count_wait(fed.data_wait)
                doing(f"computing step {step}")
                self.trace.before(step, state)
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    state, results = train_step(state, fed.inputs)
                # The step before is read only now, so the devices always have work queued.
                if unread:
                    self._log(*self._read(*unread, throughput), throughput)
                unread = fed, results
                self.checkpoints.check()
                tidy()

                doing(f"finishing step {step}")
                stop = step == steps[-1] or self.interrupted()
                must_save = stop or _due(step, self.checkpoint.keep_every)
                save = must_save or _due(step, self.checkpoint.every)
                evaluate = _due(step, self.eval_every) or (
                    self.eval_every and step == self.trainer.timeline.steps
                )
                if not (save or evaluate or inline):
                    continue
                (record, bad), unread = self._read(fed, results, throughput), None
                # Evaluate, log, then save: whatever step a run resumes from, its line is complete.
                if evaluate:
                    record |= self.evaluate(state.params)
                    if self.best and not self.monitor.worried:
                        save |= self.best.see(step, record)
                self._log(record, bool(bad or stop or evaluate), throughput)
                if must_save or (save and not self.monitor.worried):
                    self._save(step, state)
                if stop:
                    break
                if save or evaluate:
                    throughput.resume()
        self.monitor.stop(step)
        if step < steps[-1]:
            raise Preempted(f"Stopped and saved at step {step}. Run the same command to go on.")

    def evaluate_start(self, params: Params) -> Record:
        """The line of step 0, for a run that starts from a model."""
        results = self.evaluate(params)
        record = _finite({"step": 0, "tokens": 0, "time": time.time(), **results})
        if results:
            shown = [f"{key.removeprefix('eval/')} {value:.4f}" for key, value in results.items()]
            log.info("validation at step 0: %s", ", ".join(first_few(shown, 100)))
            if self.metrics:
                self.metrics.write(record)
        return record

    def _read(self, fed: Fed, results: dict[str, jax.Array], throughput: Throughput) -> tuple[Record, bool]:
        """Waits for a step to finish. Also says whether it was bad."""
        values = {name: float(value) for name, value in jax.device_get(results).items()}
        timeline = self.trainer.timeline
        rows = len(timeline.rows(fed.step))
        throughput.count(rows * timeline.seq_len, fed.flops)
        good = self.monitor.update(fed.step, values["loss"], values["grad_norm"], rows)
        record = {
            "step": fed.step,
            "loss": values.pop("loss"),
            "tokens": timeline.tokens(fed.step),
            "time": time.time(),
            "batch_size": rows,
            "learning_rate": fed.learning_rate,
            **values,
            "skipped_steps": self.monitor.health.skipped_steps,
        }
        return record, not good

    def _log(self, record: Record, always: bool, throughput: Throughput) -> None:
        if always or record["step"] == 1 or _due(record["step"], self.log_every):
            doing(f"logging step {record['step']}")
            record = _finite(record | throughput.report())
            if self.metrics:
                self.metrics.write(record)
                self.on_log(record)

    def _save(self, step: int, state: TrainState) -> None:
        doing(f"writing the log before saving step {step}")
        if self.metrics:
            self.metrics.sync()
        notes = {"health": dataclasses.asdict(self.monitor.health)}
        if self.best:
            notes["best"] = dataclasses.asdict(self.best)
        self.checkpoints.save(step, state, notes)


def _finite(record: Record) -> Record:
    """JSON has no NaN."""
    return {key: value if math.isfinite(value) else None for key, value in record.items()}


def _due(step: int, every: int | None) -> bool:
    return bool(every) and step % (every or 1) == 0
