"""The data loader and the evaluation step, as a run uses them."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future

import pytest

import llm
from llm.checkpoint import files
from llm.training import device_loader, validation
from tests.helpers import metrics, reproducible, thorough

# No `if __name__ == "__main__"`. Once the workers have made some steps, it names them and waits for a line.
SCRIPT = """
import sys, time
import llm
from llm.training import spec

print("started", flush=True)
loaders, served, make = [], [], spec.data_loader
spec.data_loader = lambda inputs: loaders.append(make(inputs)) or loaders[0]

def on_log(record):
    if loaders[0].starting:
        time.sleep(0.3)
    else:
        served.append(record)
        if len(served) == 8:
            print(*loaders[0].pids, flush=True)
            sys.stdin.readline()

try:
    llm.train(llm.load_recipe(sys.argv[1], sys.argv[3:]), sys.argv[2], on_log=on_log)
except llm.Preempted:
    sys.exit(75)
"""
LONG = ["train.steps=100", "eval.every=0", "checkpoint.every=0"]


@pytest.fixture
def script(recipe, tmp_path):
    """The running script, and its workers."""
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", recipe, tmp_path / "run", *LONG, "data.workers=2"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        try:
            assert process.stdout.readline() == "started\n"
            workers = [int(pid) for pid in process.stdout.readline().split()]
            assert len(workers) == 2
            yield process, workers
        finally:
            process.kill()


def is_running(pid):
    """An orphan may stay as a zombie where nothing reaps it."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.processes
@pytest.mark.parametrize("number", [signal.SIGTERM, thorough(signal.SIGINT)])
def test_a_signal_to_the_group_saves_and_the_run_resumes_without_workers(script, recipe, tmp_path, number):
    (process, workers), run = script, tmp_path / "run"
    os.killpg(process.pid, number)
    assert process.communicate("\n", timeout=300)[0] == ""
    assert process.returncode == 75
    assert not any(map(is_running, workers))
    assert files.saved_steps(run / "checkpoints") == [metrics(run)[-1]["step"]]
    for folder in (run, tmp_path / "unbroken"):
        llm.train(llm.load_recipe(recipe, [*LONG, "data.workers=0"]), folder)
    assert reproducible(run) == reproducible(tmp_path / "unbroken")


@pytest.mark.processes
@pytest.mark.thorough
def test_workers_end_with_a_trainer_that_is_killed(script):
    process, workers = script
    assert all(map(is_running, workers))
    process.kill()
    process.wait()
    deadline = time.monotonic() + 60
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("devices_finish_first", [True, False])
def test_a_wait_counts_only_once_the_devices_are_idle(monkeypatch, devices_finish_first):
    future, now, fed = Future(), [0], device_loader.DeviceBatch(1, None, 0.0, 0)

    def devices_busy():
        now[0] += 1
        if now[0] == 5 and not devices_finish_first:
            future.set_result(fed)
        return now[0] < 10

    def clock():
        if not future.done():
            future.set_result(fed)
            return now[0]
        return now[0] + 3

    monkeypatch.setattr(device_loader, "time", type("Clock", (), {"perf_counter": clock}))
    assert device_loader._wait_for(future, devices_busy).data_wait == (3 if devices_finish_first else 0)
    assert now == [10 if devices_finish_first else 5]


def test_waits_are_logged_and_flops_are_not_counted_without_a_peak(recipe, tmp_path, monkeypatch):
    load, flops = device_loader.DeviceLoader.load, {}

    def load_that_waited(self, step):
        fed = load(self, step)
        flops[step] = fed.flops
        return fed._replace(data_wait=1e6)

    monkeypatch.setattr(device_loader, "_wait_for", lambda future, _: future.result())
    monkeypatch.setattr(device_loader.DeviceLoader, "load", load_that_waited)
    llm.train(llm.load_recipe(recipe, ["eval.every=0"]), tmp_path, until=2)
    waits = [line["data_wait_fraction"] * 8 * 32 / line["tokens_per_second"] for line in metrics(tmp_path)]
    assert sum(waits) == pytest.approx(2e6)
    assert flops == {1: 0, 2: 0}


def test_an_evaluation_step_that_cannot_compile_fails_before_the_first_step(recipe, tmp_path, monkeypatch):
    def broken(*_):
        raise NotImplementedError

    monkeypatch.setattr(validation, "eval_step", broken)
    with pytest.raises(NotImplementedError):
        llm.train(llm.load_recipe(recipe), tmp_path, on_log=lambda _: pytest.fail("took a step"))
