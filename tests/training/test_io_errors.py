"""Each kind of I/O error, at the reads and writes of a run that starts and of one that resumes."""

import collections
import fnmatch
import functools
import json
import os
import re
import shutil
from unittest import mock

import pytest

from testing.io_faults import Faults
from tests import io_errors
from tests.helpers import metrics, thorough

pytestmark = io_errors.needs_shim

# Few arrays on one device, since most of the time of a case goes into saving and restoring them.
RECIPE = """\
extends: gpt-tiny
tokenizer: tokenizer.model
model: {width: 16, decoder: {layers: 1, heads: 1, bias: false, norm: rms}}
data: {seq_len: 8, corpora: {big: {path: big}}}
train: {steps: 4, batch_size: 2}
checkpoint: {keep: 1}
log: {every: 1}
"""
LAST = 3


@functools.cache
def compile_once():
    """In the worker. Every case has the same programs, and tracing them would take most of its time."""
    import jax

    from llm.training import validation
    from llm.training.trainer import Trainer

    made = {}

    def once(function):
        def cached(*arguments):
            if function not in made:
                made[function] = function(*arguments)
            return made[function]

        return cached

    first_state, compile_step = once(Trainer.init_state), Trainer.compile

    def step(trainer, number):
        trainer.compiled = made.get("step")
        return made.setdefault("step", compile_step(trainer, number))

    Trainer.compile, validation._compile = step, once(validation._compile)
    # The step donates its state.
    Trainer.init_state = lambda trainer: jax.tree.map(lambda x: x.copy(), first_state(trainer))


def train_in_worker(folder, until):
    compile_once()
    return io_errors.command("train", folder / "recipe.yaml", "--out", folder / "run", "--until", until)


def generalised(path):
    """One pattern for a corpus's shards, and one for what is inside a checkpoint."""
    path = re.sub(r"^big/\d+\.", "big/0*.", path)
    return re.sub(r"^(run/checkpoints/[^/]+)/.+", r"\1/*", path)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


class Bench:
    """A recipe, its corpus and its run in one folder, and a process in which their files can fail."""

    def __init__(self, faults, worker):
        self.faults, self.folder, self.run = faults, faults.folder, faults.folder / "run"
        self._worker, self._continued = worker, set()
        assert self.train(LAST).status == 0
        self.unbroken = self.losses()
        self.starts, self.calls = {}, {}
        shutil.rmtree(self.run)
        for done in (0, 1):
            self.starts[done] = contents(self.folder)
            with faults.recording() as self.calls[done]:
                assert self.train(done + 1).status == 0

    def train(self, until):
        return self._worker.submit(train_in_worker, self.folder, until).result(timeout=600)

    def losses(self):
        return [(line["step"], line["loss"]) for line in metrics(self.run) if "loss" in line]

    def attempt(self, done, case):
        """How the command that goes on from step `done` ends, and what is wrong, if anything."""
        shutil.rmtree(self.run, ignore_errors=True)
        for name, data in self.starts[done].items():
            if name.startswith("run/"):
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / name).write_bytes(data)
        with case.injected(self.faults) as rule:
            outcome = self.train(done + 1)
        if not rule.failed:  # TensorStore's number of calls varies
            return "not reached", None
        problem = io_errors.misreported(case, outcome) or self._harm(done, outcome) or self._go_on(case)
        return outcome.status, problem

    def _harm(self, done, outcome):
        before, after = self.starts[done], contents(self.folder)
        replaced = any(name.startswith(f"run/checkpoints/{done + 1}/") for name in after)
        if any("set-aside" in name for name in after):
            return "a checkpoint was set aside"
        if outcome.status == 0 and not (replaced and self.losses() == self.unbroken[: done + 1]):
            return f"it finished without its checkpoint, or with the losses {self.losses()}"
        for name, data in before.items():
            if name == "run/run.json":
                kept = json.loads(after[name])["starts"][0] == json.loads(data)["starts"][0]
            elif name == "run/metrics.jsonl":
                kept = after[name].startswith(data)
            else:
                kept = after.get(name) == data or (replaced and name.startswith("run/checkpoints/"))
            if not kept:
                return f"{name} was lost or changed"
        return None

    def _go_on(self, case):
        """Once for each way in which the folder is left, and whenever a write in a checkpoint has failed."""
        found = contents(self.run)
        names = {re.sub(r"[0-9a-f]{8,}|tfevents.*", "", name) for name in found}
        lines = [found.get(name, b"").count(b"\n") for name in ("run.json", "metrics.jsonl")]
        saving = "tmp/" in case.site.pattern and not case.lasting
        state = frozenset(names), self.run.exists(), *lines, case if saving else None
        if state in self._continued:
            return None
        outcome = self.train(LAST)
        if outcome.status or (self.run / "set-aside").exists() or self.losses() != self.unbroken:
            return f"it does not go on as the unbroken run does: {outcome.err[-500:]}"
        self._continued.add(state)
        return None

    def sweep(self, done, cases):
        statuses, problems = collections.Counter(), []
        for case in cases:
            status, problem = self.attempt(done, case)
            statuses[status] += 1
            print(f"{case}: {status} {problem or ''}", flush=True)
            problems += [f"{case}: {problem}"] if problem else []
        print(dict(statuses))
        assert not problems, "\n".join(problems)
        return statuses


@pytest.fixture(scope="module")
def bench(workspace, tmp_path_factory):
    faults = Faults(tmp_path_factory.mktemp("io-errors"))
    shutil.copytree(workspace / "big", faults.folder / "big")
    shutil.copy(workspace / "tokenizer.model", faults.folder)
    (faults.folder / "recipe.yaml").write_text(RECIPE)
    with mock.patch.dict(os.environ, JAX_NUM_CPU_DEVICES="1"):
        worker = faults.worker()
    with worker:
        yield Bench(faults, worker)


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("read", "big/0*.tokens"),
        ("write", "run/metrics.jsonl"),
        thorough("read", "big/validation.index"),
        thorough("write", "run/tensorboard/events.out.tfevents.*"),
    ],
)
def test_an_error_is_survived_if_it_passes_and_stops_the_run_if_it_lasts(bench, kind, pattern):
    passing, *lasting = io_errors.cases(io_errors.Site(kind, pattern, 0))
    assert bench.sweep(1, [passing]) == {0: 1}
    assert bench.sweep(1, lasting) == collections.Counter(case.status for case in lasting)


AREAS = {"checkpoints": ("run/checkpoints/*", 3), "run": ("run*", 2), "inputs": ("*", 2)}


@pytest.mark.thorough
@pytest.mark.parametrize("area", AREAS)
@pytest.mark.parametrize("done", [0, 1], ids=["start", "resume"])
def test_no_error_at_any_site_harms_a_run(bench, done, area):
    def area_of(path):
        return next(name for name, (pattern, _) in AREAS.items() if fnmatch.fnmatchcase(path, pattern))

    calls = [call for call in bench.calls[done] if area_of(call.path) == area]
    sites = io_errors.sites(calls, generalised, AREAS[area][1])
    print(f"{len(calls)} calls, {len(sites)} sites")
    statuses = bench.sweep(done, [case for site in sites for case in io_errors.cases(site)])
    assert {0, 2, 69} <= set(statuses)
    assert statuses["not reached"] < statuses.total() / 10
