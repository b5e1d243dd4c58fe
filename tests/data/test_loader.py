"""The data loader, against one call of the dataset and the collator for the whole step."""

import contextlib
import itertools
import os
import pickle
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm import UserError, load_recipe
from llm.data import loader
from llm.data import loader as data_loader
from llm.data.loader import DataLoader, batch_arrays, map_arrays
from llm.errors import Fault
from llm.training.inputs import open_inputs
from testing import emulators
from tests.helpers import thorough

ROWS = 11


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loader, "_CHUNK_TOKENS", 200)


def opened(name, *corpora):
    paths = [f"data.corpora.c{n}.path={path}" for n, path in enumerate(corpora)]
    memory = ["objective.memory=8"] if name == "xlnet" else []
    return open_inputs(load_recipe(f"{name}-tiny", ["data.seq_len=32", *memory, *paths]))


def positions(step):
    return list(range(step * ROWS, (step + 1) * ROWS))


def steps_of(loader, ahead=3):
    for step in range(ahead):
        loader.prefetch(positions(step))
    for step in itertools.count():
        loader.prefetch(positions(step + ahead))
        yield step, loader.load(positions(step))


@contextlib.contextmanager
def running(inputs, workers=2):
    """A loader whose workers are all up, and its steps from there on."""
    with contextlib.closing(DataLoader(inputs.dataset, inputs.collator.batch, workers, workers)) as loader:
        steps = steps_of(loader)
        while loader.starting:
            next(steps)
            time.sleep(0.05)
        yield loader, steps


def assert_is_the_batch_of(inputs, at, batch):
    expected = inputs.collator.batch(inputs.dataset.rows(at))
    assert map_arrays(lambda x: x.dtype, batch) == map_arrays(lambda x: x.dtype, expected)
    for ours, theirs in zip(batch_arrays(batch), batch_arrays(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    "name",
    ["gpt", "bert", "roberta", "albert", "electra", "xlnet", "t5", "ul2", "mbart", "mass", "xlm", "skipgram"],
)
def test_chunks_change_no_batch(workspace, name):
    pairs = [workspace / "pairs"] if name in ("t5", "mbart", "xlm") else []
    inputs = opened(name, workspace / "big", workspace / "small", *pairs)
    loader = DataLoader(inputs.dataset, pickle.loads(pickle.dumps(inputs.collator)).batch, 0, 0)

    @settings(max_examples=5)
    @given(st.lists(st.integers(0, 10**6), min_size=1, max_size=20))
    def check(at):
        assert_is_the_batch_of(inputs, at, loader.load(at))

    check()


@pytest.mark.parametrize(
    ("name", "corpus"), [("bert", "big"), thorough("t5", "pairs"), thorough("cbow", "big")]
)
def test_workers_make_the_same_batches_without_jax(workspace, monkeypatch, name, corpus):
    inputs = opened(name, workspace / "small", workspace / corpus)
    with running(inputs) as (loader, steps):
        with monkeypatch.context() as patch:
            patch.setattr(type(inputs.dataset), "rows", lambda *_: pytest.fail("read in this process"))
            for pid in (pids := loader.pids):
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGINT)
            batches = list(itertools.islice(steps, 30))
        if sys.platform == "linux":
            assert not any("jaxlib" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    for step, batch in batches:
        assert_is_the_batch_of(inputs, positions(step), batch)


def test_a_worker_s_error_comes_at_its_step_and_its_death_is_a_fault(workspace, tmp_path):
    inputs = opened("gpt", shutil.copytree(workspace / "big", tmp_path / "big"))
    with running(inputs, 1) as (loader, steps):
        os.kill(loader.pids[0], signal.SIGKILL)
        with pytest.raises(Fault, match="was killed by signal 9"):
            list(itertools.islice(steps, 30))

    with running(inputs, 1) as (loader, steps):
        for shard in (tmp_path / "big").glob("*.tokens"):
            shard.write_bytes(bytes(shard.stat().st_size))
        with pytest.raises(UserError, match="does not match its checksum") as caught:
            list(itertools.islice(steps, 30))
        assert "In a worker" in caught.value.__notes__[0]


@pytest.mark.parametrize("program", ["/missing/python", shutil.which("false")])
def test_the_loader_goes_on_without_a_worker_that_cannot_start(workspace, monkeypatch, caplog, program):
    monkeypatch.setattr(sys, "executable", program)
    monkeypatch.setattr(data_loader.log, "handlers", [caplog.handler])
    inputs = opened("gpt", workspace / "big")
    with running(inputs) as (loader, steps):
        step, batch = next(steps)
        assert not loader.pids
    assert_is_the_batch_of(inputs, positions(step), batch)
    assert "goes on with 0 workers" in caplog.text


@pytest.mark.parametrize(
    ("collating", "waiting", "limit", "expected"),
    [(1.0, 0.5, 6, [2, 4, 6]), (1.0, 0.5, 0, []), (1.0, 0.01, 6, []), (0.1, 0.5, 6, [])],
)
def test_workers_are_added_only_while_collating_keeps_the_devices_waiting(
    workspace, monkeypatch, collating, waiting, limit, expected
):
    """Each step takes a second of a made-up clock, and a worker is a stand-in that runs in this process."""
    inputs, now, counts = opened("gpt", workspace / "big"), [0.0], []
    example = inputs.collator.batch(inputs.dataset.rows([0]))

    def collate(rows):
        now[0] += collating
        return example

    class StandIn:
        ready = has_free_slot = True
        pid = queued = 0

        def __init__(self, setup): ...
        def submit(self, request): ...
        def read_into(self, targets): ...
        def wait(self):
            return collate(None)

    monkeypatch.setattr(data_loader, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(data_loader, "pickle", type("Pickle", (), {"dumps": lambda job: b""}))
    monkeypatch.setattr(data_loader, "_LoaderWorker", StandIn)
    loader = DataLoader(inputs.dataset, collate, 0, limit)
    for step in range(20):
        loader.prefetch([step])
        loader.load([step])
        now[0] += 1 - collating
        loader.report_wait(waiting)
        counts.append(len(loader.pids))
    assert list(dict.fromkeys(counts)) == [0, *expected]


@pytest.mark.storage
def test_workers_fetch_nothing_more_from_object_storage(workspace):
    from llm import storage

    with emulators.isolated(), emulators.gcs() as url:
        for path in (workspace / "big").iterdir():
            storage.upload(path, storage.resolve(f"{url}/big") / path.name)
        inputs = opened("bert", f"{url}/big")
        emulators.TRAFFIC.reset()
        with running(inputs) as (loader, steps):
            batches = list(itertools.islice(steps, 30))
            assert len(loader.pids) == 2
        requests = [tuple(request) for request in emulators.TRAFFIC.requests]
    assert len(set(requests)) == len(requests) > 0
    for step, batch in batches:
        assert_is_the_batch_of(opened("bert", workspace / "big"), positions(step), batch)
