"""Joins an objective, a stream and a mesh into a compiled step and the inputs that it takes."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from llm import sharding
from llm.data.loader import DataLoader
from llm.data.rows import Rows
from llm.hosts import memory
from llm.hosts.watchdog import doing
from llm.training.config import OptimizerConfig, ScheduleConfig, TrainConfig
from llm.training.flags import Options
from llm.training.schedule import Timeline, rate_factor
from llm.training.state import TrainState, abstract_state, shardings
from llm.training.step import StepInput, eval_step, train_step
from llm.types import Batch, Params, Trainable

_PREFETCH = 2
_ANNOUNCED = 32  # steps
_POLL_SECONDS = 0.001


class Fed(NamedTuple):
    """A step's input, on the devices, and what the host knows about it."""

    step: int
    inputs: StepInput
    learning_rate: float
    flops: int
    data_wait: float = 0.0
    """Seconds for which the devices were idle until it came."""


@dataclasses.dataclass
class Trainer:
    """Its methods must run inside `jax.set_mesh(mesh)`."""

    objective: Trainable
    rows: Callable[[Sequence[int]], Any]
    """From positions in the run to what the objective makes its batch of."""
    timeline: Timeline
    mesh: Mesh
    train: TrainConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    announce: Callable[[Sequence[int]], None] | None = None
    """Hears of the rows that `rows` will soon be asked for."""
    compiler_options: Options = dataclasses.field(default_factory=dict)
    compiled: jax.stages.Compiled | None = None
    """The step, if it has been compiled already."""
    loader: DataLoader | None = None
    """Makes the same batches as `rows` and the objective, with worker processes."""
    counts_flops: bool = True
    """Otherwise each step's `flops` is 0."""

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        return abstract_state(self.objective, self.optimizer, self.mesh)

    def lower(self, inputs: Any) -> jax.stages.Lowered:
        """The step, ready to compile. It donates the state, and returns it split as it came."""
        step = functools.partial(train_step, self.objective, self.optimizer)
        outputs = shardings(self.abstract_state), NamedSharding(self.mesh, PartitionSpec())
        jitted = jax.jit(
            step, donate_argnums=0, out_shardings=outputs, compiler_options=self.compiler_options
        )
        return jitted.lower(self.abstract_state, inputs)

    def compile(self, step: int) -> jax.stages.Compiled:
        if self.compiled:
            return self.compiled
        doing(f"reading the rows of step {step}")
        if self.announce:
            self.announce(self._positions(step))
        inputs = self.feed(step).inputs
        doing("compiling the step")
        compiled = self.lower(inputs).compile()
        memory.release_freed()
        return compiled

    def learning_rate(self, step: int) -> float:
        return self.optimizer.learning_rate * rate_factor(self.schedule, self.timeline, step)

    @functools.cached_property
    def _own(self) -> np.ndarray:
        """The rows of a microbatch that this host's devices hold."""
        rows = np.arange(self.train.microbatch)
        parts = sharding.named(self.mesh, ("batch",), rows.shape).addressable_devices_indices_map(rows.shape)
        return np.unique(np.concatenate([rows[part] for part in parts.values()]))

    def _positions(self, step: int) -> list[int]:
        """Of this host's rows. A step that ends inside a microbatch may leave it none."""
        rows, own = self.timeline.rows(step), self._own.tolist()
        positions = (first + row for first in rows[:: self.train.microbatch] for row in own)
        return [position for position in positions if position < rows.stop]

    def feed(self, step: int) -> Fed:
        rows, positions = self.timeline.rows(step), self._positions(step)
        # A host with no rows still needs a batch's shapes and an estimate of its FLOPs.
        loaded = positions or [rows.start]
        batch = self.loader.load(loaded) if self.loader else self.objective.batch(self.rows(loaded))
        flops = self.objective.flops(batch) * len(rows) // len(loaded) if self.counts_flops else 0
        if not positions:
            batch = jax.tree.map(lambda x: x[:0], batch)
        rate = self.learning_rate(step)
        used = math.ceil(len(rows) / self.train.microbatch)
        scalars = np.int32(used), np.float32(rate), np.uint32(step), np.uint32(self.train.seed)
        # `device_put` would compare the hosts' values, with a collective, from the prefetching thread.
        whole = NamedSharding(self.mesh, PartitionSpec())
        inputs = StepInput(
            self._place(batch, self.train.batch_size // self.train.microbatch),
            *(jax.make_array_from_process_local_data(whole, np.asarray(x), ()) for x in scalars),
        )
        if not self.train.batch_grows:
            inputs = inputs._replace(microbatches=None)
        return Fed(step, inputs, rate, flops)

    def prefetch(
        self, steps: range, devices_busy: Callable[[], bool] = lambda: False
    ) -> Generator[Fed, None, None]:
        """Feeds on another thread. No position is kept: what was fetched and not used is just dropped."""
        unannounced = iter(steps)

        def feed(step: int, data_wait: float) -> Fed:
            for later in itertools.islice(unannounced, _ANNOUNCED if step == steps[0] else 1):
                self._look_ahead(later)
            if self.loader:
                self.loader.report_wait(data_wait)
            return self.feed(step)

        with contextlib.ExitStack() as stack:
            if self.loader:
                stack.callback(self.loader.close)
            pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
            stack.callback(pool.shutdown, cancel_futures=True)
            ahead = collections.deque(pool.submit(feed, step, 0.0) for step in steps[:_PREFETCH])
            data_wait = 0.0
            for step in steps:
                if step + _PREFETCH in steps:
                    ahead.append(pool.submit(feed, step + _PREFETCH, data_wait))
                fed = _awaited(ahead.popleft(), devices_busy)
                data_wait = fed.data_wait if step > steps[0] else 0.0  # any loader makes the first step wait
                yield fed

    def _look_ahead(self, step: int) -> None:
        if (self.announce or self.loader) and (positions := self._positions(step)):
            if self.announce:
                self.announce(positions)
            if self.loader:
                self.loader.prefetch(positions)

    def _place(self, batch: Batch, microbatches: int) -> Batch:
        """From this host's rows. Rows of zeros, which have no weight, fill the rest of the microbatches."""
        rows = microbatches * len(self._own)

        def place(x: np.ndarray) -> jax.Array:
            if len(x) < rows:
                x = np.concatenate([x, np.zeros((rows - len(x), *x.shape[1:]), x.dtype)])
            like = jax.ShapeDtypeStruct((microbatches, self.train.microbatch, *x.shape[1:]), x.dtype)
            own = np.asarray(x).reshape(microbatches, -1, *x.shape[1:])
            split = sharding.microbatch_shardings(self.mesh, like)
            return jax.make_array_from_process_local_data(split, own, like.shape)

        return jax.tree.map(place, batch)

    @functools.cached_property
    def _eval_step(self) -> Any:
        return jax.jit(functools.partial(eval_step, self.objective), compiler_options=self.compiler_options)

    def _held_out_batch(self, rows: Rows, first: int) -> Batch:
        """The microbatch that starts at `first`, on the devices."""
        batch = self.objective.batch(rows.take(slice(first, first + self.train.microbatch)))
        return self._place(jax.tree.map(lambda x: x[self._own[self._own < len(x)]], batch), 1)

    def with_microbatch_near(self, samples: float) -> "Trainer":
        """For evaluation: the least microbatch that the mesh can split and that holds them, if it is less."""
        ways = sharding.ways("batch", self.mesh)
        size = min(self.train.microbatch, ways * math.ceil(samples / ways))
        train = self.train.replace(batch_size=size, microbatch_size=size, ramp=None, stages=None)
        return dataclasses.replace(self, train=train, compiled=None)

    def compile_evaluation(self, rows: Rows) -> None:
        """A failure at the first evaluation would lose the steps before it, on every attempt."""
        doing("compiling the evaluation step")
        batch = self._held_out_batch(rows, 0)
        self._eval_step = self._eval_step.lower(self.abstract_state.params, batch).compile()

    def evaluate(self, params: Params, held_out: Mapping[str, tuple[Rows, float | None]]) -> dict[str, float]:
        """For each corpus: the loss in nats per predicted token, and the objective's reports.

        `held_out` has each corpus's samples, and their bytes of text if bits per byte are wanted.
        """
        size = self.train.microbatch
        results: dict[str, float] = {}
        for name, (rows, text_bytes) in held_out.items():
            doing(f"evaluating on '{name}'")
            parts = []
            for first in range(0, len(rows.ids), size):
                parts.append(self._eval_step(params, self._held_out_batch(rows, first)))
            terms, reports = jax.tree.map(lambda *values: math.fsum(values), *jax.device_get(parts))
            values = {key: mean.total / mean.weight for key, mean in reports.items() if mean.weight}
            whole = sum(term.total / term.weight for term in terms.values() if term.weight)
            if "token_loss" in values:
                values |= {"loss": values.pop("token_loss"), "objective": whole}
            values.setdefault("loss", whole)
            if text_bytes:
                values["bits_per_byte"] = (
                    sum(term.total for term in terms.values()) / math.log(2) / text_bytes
                )
            results |= {f"eval/{name}/{key}": value for key, value in values.items()}
        return results


def _awaited(future: Future[Fed], devices_busy: Callable[[], bool]) -> Fed:
    """A wait costs nothing while the devices still work on the step before, so that part does not count."""
    while not future.done() and devices_busy():
        wait([future], _POLL_SECONDS)
    if future.done():
        return future.result()
    started = time.perf_counter()
    fed = future.result()
    return fed._replace(data_wait=time.perf_counter() - started)
