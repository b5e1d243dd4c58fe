"""Real processes on jax.distributed. After each fault, a restart must end as if there had been none."""

import json
import random
import re
import shutil
import time

import pytest

import llm
from llm.checkpoint.files import saved_steps
from testing.hosts import Hosts, losses, saving
from tests.helpers import assert_trees_close, metrics, reproducible

pytestmark = pytest.mark.hosts
SETTINGS = ["train.steps=90", "checkpoint.every=5", "eval.every=30", "train.dropout=0.1"]
# Slows the steps down, so that a fault finds the run where it is meant to.
PACED = """
import time
from llm.training.device_loader import DeviceLoader
load = DeviceLoader.load
DeviceLoader.load = lambda self, step: time.sleep(0.05) or load(self, step)
"""
STALLS = """
import time
from llm.data.dataset import Dataset
rows = Dataset.rows
Dataset.rows = lambda self, at: time.sleep(1e6) if at[0] // 8 + 1 == {step} else rows(self, at)
"""
# The kernel refuses any write past 20 kB of a file, from the given save on.
FILLS = """
import resource
from llm.checkpoint import Saver
save = Saver.save
def filled(self, step, *rest):
    if step == {step}:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    save(self, step, *rest)
Saver.save = filled
"""
LISTS_ROWS = """
from llm.data.dataset import Dataset
rows = Dataset.rows
Dataset.rows = lambda self, at: print("rows", *at, flush=True) or rows(self, at)
"""


def saved(run):
    return saved_steps(run / "checkpoints")


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    with Hosts(["train", recipe, *SETTINGS, "--out", run], before=dict.fromkeys((0, 1), LISTS_ROWS)) as job:
        assert job.statuses() == [0, 0]
        return run, [job.log(n) for n in (0, 1)], [job.log(n, "out") for n in (0, 1)]


def test_each_host_reads_its_own_rows_and_one_logs(unbroken):
    _, logs, outputs = unbroken
    for host, output in enumerate(outputs):
        read = {int(row) for line in output.splitlines() for row in line.split()[1:]}
        assert read == {row for row in range(720) if row % 8 // 4 == host}
    assert ("step 90/90" in logs[0], logs[1]) == (True, "")


@pytest.mark.thorough
def test_a_host_may_have_no_row_of_a_step(recipe, tmp_path):
    """The ramp's first steps fill part of the first host's half of a microbatch."""
    ramp = ["train.microbatch_size=8", "train.ramp={start: 1, tokens: 600, granularity: 1}"]
    settings = [*ramp, "train.steps=8", "eval.every=0", "data.workers=1"]
    with Hosts(["train", recipe, *settings, "--out", tmp_path / "two"]) as job:
        assert job.statuses() == [0, 0]
    llm.train(llm.load_recipe(recipe, settings), tmp_path / "one")
    sizes = [line["batch_size"] for line in metrics(tmp_path / "two")]
    assert sizes[0] == 1 and sizes[-1] > 4
    assert_trees_close(reproducible(tmp_path / "two"), reproducible(tmp_path / "one"))


def test_signals_and_kills(recipe, unbroken, tmp_path):
    command, generator = ["train", recipe, *SETTINGS, "--out", tmp_path], random.Random(0)
    with Hosts(command, before={1: PACED}) as job:
        job.until(lambda: 7 in losses(tmp_path))
        job.processes[1].terminate()
        assert job.statuses() == [75, 75]
        assert f"saved at step {saved(tmp_path)[-1]}." in job.log(0)
        assert saved(tmp_path)[-1] == metrics(tmp_path)[-1]["step"] < 90

    for victim, in_a_save in ((1, True), (0, False)):
        before = saved(tmp_path)[-1]
        with Hosts(command, before={1: PACED}) as job:
            job.until(lambda: saved(tmp_path)[-1] > before and saving(tmp_path) == in_a_save)  # noqa: B023
            time.sleep(0 if in_a_save else generator.uniform(0, 0.3))
            job.processes[victim].kill()
            assert job.statuses(30)[1 - victim] == 69
            assert f"Resuming: steps {before + 1} to" in job.log(0)

    with Hosts(command) as job:
        assert job.statuses() == [0, 0]
    assert reproducible(tmp_path) == reproducible(unbroken[0])
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["80", "85", "90"]


def test_a_stall_a_full_disk_and_a_damaged_checkpoint(recipe, unbroken, tmp_path):
    run = shutil.copytree(unbroken[0], tmp_path / "run")
    for step in (85, 90):
        shutil.rmtree(run / f"checkpoints/{step}")
    command = ["train", recipe, *SETTINGS, "--out", run]
    with Hosts([*command, "faults.stall_seconds=15"], before={1: STALLS.format(step=88)}) as job:
        assert job.statuses() == [69, 69]
        stalled = rf"host 1 \(\S+ pid {job.processes[1].pid}\) is still reading the rows of step 88\."
        assert re.search(stalled, job.log(0))
    assert saved(run) == [80, 85]

    with Hosts([*command, "checkpoint.keep=1"], before={1: FILLS.format(step=90)}) as job:
        assert job.statuses() == [69, 69]
        assert re.search("[Oo]n host 1 .* Step 90 could not be saved .*too large", job.log(0) + job.log(1))
        assert "Traceback" not in job.log(0) + job.log(1)
    assert saved(run) == [80, 85]

    # Only the second host reads this file.
    max((run / "checkpoints/85/params/ocdbt.process_1/d").iterdir(), key=lambda p: p.stat().st_size).unlink()
    with Hosts(command) as job:
        assert job.statuses() == [0, 0]
        assert "checkpoints/85 cannot be read" in job.log(0)
    assert len(list(run.glob("set-aside/*/85"))) == 1
    assert reproducible(run) == reproducible(unbroken[0])


def test_other_hosts_and_meshes_go_on_with_the_same_rows(cli, recipe, trained, tmp_path):
    command = ["train", recipe, "--out", tmp_path]
    cli(*command, "--until", 3)
    # With fewer parts of the batch than hosts, two hosts read the same rows.
    for until, count, mesh in ((6, 4, "{fsdp: 2, tensor: 2}"), (9, 2, "{data: 2, fsdp: 1, sequence: 2}")):
        with Hosts(
            [*command, f"mesh={mesh}", "train.microbatch_size=4", "--until", until], count, 4 // count
        ) as job:
            assert job.statuses() == [0] * count
    cli(*command)
    assert_trees_close(reproducible(tmp_path), reproducible(trained), 1e-5)
    assert [start["hosts"] for start in json.loads((tmp_path / "run.json").read_text())["starts"]] == [
        1,
        4,
        2,
        1,
    ]


def test_hosts_that_disagree_are_refused(workspace, recipe, tmp_path):
    differences = ["optimizer.learning_rate=0.5", f"data.corpora.small.path={workspace}/big"]
    with Hosts(["train", recipe, "--out", tmp_path / "run"], own={1: differences}) as job:
        assert job.statuses() == [2, 2]
        assert all(part in job.log(1) for part in ("optimizer.learning_rate", "contents of the corpus.small"))
    assert not (tmp_path / "run/run.json").exists()
    with Hosts(["train", recipe, "--out"], own={n: [tmp_path / str(n)] for n in (0, 1)}) as job:
        assert job.statuses() == [2, 2]
        assert "is not the folder that host 0 sees" in job.log(1)


def test_generating_and_a_command_for_one(cli, trained):
    command = ["generate", trained, "--temperature", 0, "--max-tokens", 8, "--json"]
    with Hosts(command) as job:
        assert job.statuses() == [0, 0]
        (alone,) = cli(*command).json["completions"]
        alone["log_probability"] = pytest.approx(alone["log_probability"])  # another mesh rounds otherwise
        assert (json.loads(job.log(0, "out")), job.log(1, "out")) == ({"completions": [alone]}, "")
    with Hosts(["recipes"]) as job:
        assert job.statuses() == [0, 0]
        assert (job.log(0, "out"), job.log(1, "out")) == (cli("recipes").out, "")
