"""Real processes and real signals."""

import os
import pty
import random
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from llm.checkpoint import files
from tests.convert.models import exported, tensors
from tests.helpers import metrics, reproducible, thorough

pytestmark = pytest.mark.processes
LLM = [sys.executable, "-m", "llm"]
SETTINGS = ["train.steps=200", "checkpoint.every=5", "eval.every=20", "train.dropout=0.1"]


@pytest.fixture
def start():
    started = []

    def launch(*arguments, **options):
        options = {"stderr": subprocess.PIPE, "text": True} | options
        started.append(subprocess.Popen([*LLM, *map(str, arguments)], **options))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()


def wait_for_step(process, step):
    assert any(line.startswith("step ") and int(line[5:].split("/")[0]) >= step for line in process.stderr)


def finish(process):
    error = process.communicate(timeout=300)[1]
    assert "Traceback" not in error
    return process.returncode


@pytest.mark.parametrize("signals", ["TERM KILL INT", thorough("KILL TERM KILL INT KILL KILL")])
def test_signals_and_kills_end_in_the_unbroken_run(start, recipe, tmp_path, signals):
    assert (
        finish(start("train", recipe, *SETTINGS, "checkpoint.every=0", "--out", tmp_path / "unbroken")) == 0
    )
    run, generator = tmp_path / "broken", random.Random(0)
    for n, number in enumerate((signal.Signals[f"SIG{name}"] for name in signals.split()), 1):
        process = start("train", recipe, *SETTINGS, "--out", run)
        wait_for_step(process, 15 * n)
        time.sleep(generator.uniform(0, 0.2))
        process.send_signal(number)
        if number == signal.SIGKILL:
            assert finish(process) == -signal.SIGKILL
        else:
            assert finish(process) == 75
            assert files.saved_steps(run / "checkpoints")[-1] == metrics(run)[-1]["step"]
    assert finish(start("train", recipe, *SETTINGS, "--out", run)) == 0
    assert reproducible(run) == reproducible(tmp_path / "unbroken")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["190", "195", "200"]


@pytest.mark.parametrize("moment", ["jaxlib", "Execution:"])
def test_a_signal_before_the_first_step_also_exits_75(start, recipe, tmp_path, moment):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = start("train", recipe, "train.steps=1e6", "--out", tmp_path / "run", env=environment)
    assert any(moment in line for line in process.stderr)
    process.terminate()
    assert finish(process) == 75


def test_a_second_trainer_is_refused_and_the_first_goes_on(start, recipe, tmp_path):
    command = ["train", recipe, "train.steps=1e6", "log.every=100", "--out", tmp_path]
    first = start(*command)
    wait_for_step(first, 1)
    second = start(*command)
    assert "Another `llm train`" in second.communicate(timeout=120)[1]
    assert (second.returncode, first.poll()) == (2, None)
    first.terminate()
    assert finish(first) == 75


def test_compiled_steps_are_cached_for_the_user(start, recipe, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    assert finish(start("train", recipe, "--out", tmp_path / "run", "--until", 1, env=environment)) == 0
    assert any("train_step" in path.name for path in (tmp_path / "llm/jax").iterdir())


def test_a_damaged_checkpoint_gives_no_traceback(start, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    for path in (run / "checkpoints/12/params/ocdbt.process_0/d").iterdir():
        path.write_bytes(b"")
    assert finish(start("generate", run)) == 2


def test_a_closed_pipe_is_not_an_error_message(start, workspace):
    process = start("data", "cat", workspace / "big", stdout=subprocess.PIPE)
    process.stdout.close()
    assert process.stderr.read() == ""


def test_a_terminal_gets_a_bar(start, recipe, tmp_path):
    ours, theirs = pty.openpty()
    process = start("train", recipe, "--out", tmp_path, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:  # EIO, once the process is gone
        while True:
            screen += terminal.read(4096)
    assert process.wait() == 0
    assert all(
        part in screen.decode() for part in ("━", "step 12/12", "tokens/s", "left", "validation at step 8")
    )


def test_a_killed_conversion_leaves_nothing_that_looks_finished(start, cli, tmp_path):
    source, out = exported(tmp_path / "source", "gpt-tiny", "model.width=1024"), tmp_path / "out"
    command = ["convert", source, "--to", "native", "--shard-size", "1MB", "--out", out]
    process = start(*command)
    while not any(out.glob("*/*/*.safetensors")):
        assert process.poll() is None
        time.sleep(0.001)
    process.kill()
    assert finish(process) == -signal.SIGKILL
    assert [path.name for path in out.iterdir()] == ["converting"]
    assert "has not finished" in cli("inspect", out, status=2).err
    assert finish(start(*command)) == 0
    assert cli("inspect", out, "--json").json["weights"] == cli("inspect", source, "--json").json["weights"]


SAVE_TOGETHER = """
import sys, pathlib, jax
address, number, run, out = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(number), cluster_detection_method="deactivate", coordinator_bind_address=address
)
from llm.checkpoint.saving import Saver
from llm.distributed.mesh import make_mesh
from llm.convert.opening import open_model
from llm.model import transformer
model, mesh = open_model(run), make_mesh({"data": 1, "fsdp": 4, "tensor": 2})
saver = Saver(pathlib.Path(out))
saver.save(99, {"params": model.load({"backbone": transformer.shapes(model.config, mesh)})})
saver.close()
"""


def test_a_checkpoint_from_several_hosts_converts_on_one_device(start, cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    cli("convert", run, "--to", "native", "--out", tmp_path / "before")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", SAVE_TOGETHER, address]
    hosts = [subprocess.Popen([*command, n, tmp_path / "before", run / "checkpoints"]) for n in "01"]
    try:
        assert [host.wait(120) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert (run / "checkpoints/99/params/ocdbt.process_1").exists()
    alone = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    assert finish(start("convert", run, "--to", "native", "--out", tmp_path / "after", env=alone)) == 0
    np.testing.assert_equal(tensors(tmp_path / "after"), tensors(tmp_path / "before"))
    assert finish(start("generate", run, "--max-tokens", 2, env=alone)) == 0
