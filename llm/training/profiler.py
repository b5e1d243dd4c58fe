"""Profiling: a trace of chosen steps for XProf, which reads it as a plugin of TensorBoard."""

import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax

from llm import storage
from llm.distributed import hosts

log = logging.getLogger(__name__)


class Trace:
    def __init__(self, folder: Path, steps: tuple[int, int] | None) -> None:
        self._folder, self._steps = folder, range(steps[0], steps[1] + 1) if steps else range(0)
        self._staged: Path | None = None
        self._first = self._last = 0

    def before(self, step: int, state: Any) -> None:
        """At each end it waits for `state`, so that the trace holds whole steps."""
        if (step in self._steps) != bool(self._staged):
            jax.block_until_ready(state)
            if self._staged:
                return self.close()
            self._staged, self._first = Path(tempfile.mkdtemp(prefix="llm-trace-")), step
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # it would slow the loader down
            jax.profiler.start_trace(self._staged, profiler_options=options)
        self._last = step

    def close(self) -> None:
        staged, self._staged = self._staged, None
        if not staged:
            return
        try:
            jax.profiler.stop_trace()
            folder = (
                self._folder / "tensorboard" / "plugins" / "profile" / f"steps-{self._first}-{self._last}"
            )
            if not (remote := storage.is_remote(folder)):
                folder.mkdir(parents=True, exist_ok=True)
            (path,) = staged.rglob("*.xplane.pb")
            target = folder / f"host-{hosts.index()}.xplane.pb"
            if remote:
                storage.upload(path, target)
            else:
                with path.open("rb") as source, storage.replacing(target) as file:
                    shutil.copyfileobj(source, file)
            log.info("The trace is in %s.", folder)
        finally:
            shutil.rmtree(staged)
