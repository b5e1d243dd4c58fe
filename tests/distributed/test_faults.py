"""Real processes on jax.distributed. After each fault, a restart must end as if there had been none."""

import json
import re
import time

import pytest

import llm
from testing.hosts import Hosts, losses, saving
from tests.helpers import assert_trees_close, metrics, reproducible, saved, thorough

pytestmark = pytest.mark.hosts
SETTINGS = ["train.steps=60", "checkpoint.every=5", "eval.every=30", "train.dropout=0.1"]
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
import resource, sys
from llm.checkpoint.saving import Saver
save = Saver.save
def filled(self, step, *rest):
    if step == {step}:
        sys.dont_write_bytecode = True  # a .pyc would be cut off too
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    save(self, step, *rest)
Saver.save = filled
"""
IMPATIENT = "from llm.distributed import hosts; hosts.VISIBLE_SECONDS = 1"
LISTS_ROWS = """
from llm.data.dataset import Dataset
rows = Dataset.rows
Dataset.rows = lambda self, at: print("rows", *at, flush=True) or rows(self, at)
"""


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
        assert read == {row for row in range(480) if row % 8 // 4 == host}
    assert ("step 60/60" in logs[0], logs[1]) == (True, "")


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


def kill(command, run, victim, in_a_save):
    before = max(saved(run), default=0)
    with Hosts(command, before={1: PACED}) as job:
        job.until(lambda: max(saved(run), default=0) > before and saving(run) == in_a_save)
        time.sleep(0 if in_a_save else 0.25)
        job.processes[victim].kill()
        assert job.statuses(30)[1 - victim] == 69
        assert f"steps {before + 1} to" in job.log(0)


def test_a_signal_a_kill_a_stall_a_full_disk_and_a_damaged_checkpoint(recipe, unbroken, tmp_path):
    """One run meets them all in turn, so each launch is also the recovery from the fault before."""
    run = tmp_path / "run"
    command = ["train", recipe, *SETTINGS, "--out", run]
    with Hosts(command, before={1: PACED}) as job:
        job.until(lambda: 7 in losses(run))
        job.processes[1].terminate()
        assert job.statuses() == [75, 75]
        assert f"saved at step {saved(run)[-1]}." in job.log(0)
        assert saved(run)[-1] == metrics(run)[-1]["step"] < 60

    kill(command, run, victim=1, in_a_save=True)

    before = saved(run)[-1]
    with Hosts([*command, "faults.stall_seconds=15"], before={1: STALLS.format(step=53)}) as job:
        assert job.statuses() == [69, 69]
        assert f"Resuming: steps {before + 1} to" in job.log(0)
        stalled = rf"host 1 \(\S+ pid {job.processes[1].pid}\) is still reading the samples of step 53\."
        assert re.search(stalled, job.log(0))
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["40", "45", "50"]

    with Hosts([*command, "checkpoint.keep=1"], before={1: FILLS.format(step=55)}) as job:
        assert job.statuses() == [69, 69]
        assert re.search("[Oo]n host 1 .* Step 55 could not be saved .*too large", job.log(0) + job.log(1))
        assert "Traceback" not in job.log(0) + job.log(1)
    assert saved(run) == [40, 45, 50]

    # Only the second host reads this file.
    max((run / "checkpoints/50/params/ocdbt.process_1/d").iterdir(), key=lambda p: p.stat().st_size).unlink()
    with Hosts(command) as job:
        assert job.statuses() == [0, 0]
        assert "checkpoints/50 cannot be read" in job.log(0)
    assert len(list(run.glob("set-aside/*/50"))) == 1
    assert reproducible(run) == reproducible(unbroken[0])


@pytest.mark.thorough
def test_a_kill_of_process_0_between_saves(recipe, unbroken, tmp_path):
    command = ["train", recipe, *SETTINGS, "--out", tmp_path]
    kill(command, tmp_path, victim=0, in_a_save=False)
    with Hosts(command) as job:
        assert job.statuses() == [0, 0]
    assert reproducible(tmp_path) == reproducible(unbroken[0])


@pytest.mark.parametrize(
    ("count", "mesh"),
    # With fewer shards of the batch than hosts, two hosts read the same samples.
    [(2, "{data: 2, fsdp: 1, sequence: 2}"), thorough(4, "{fsdp: 2, tensor: 2}")],
)
def test_other_hosts_and_meshes_go_on_with_the_same_rows(cli, recipe, trained, tmp_path, count, mesh):
    command = ["train", recipe, "--out", tmp_path]
    cli(*command, "--until", 3)
    with Hosts([*command, f"mesh={mesh}", "train.microbatch_size=4", "--until", 7], count, 4 // count) as job:
        assert job.statuses() == [0] * count
    cli(*command)
    assert_trees_close(reproducible(tmp_path), reproducible(trained), 1e-5)
    launches = json.loads((tmp_path / "run.json").read_text())["starts"]
    assert [launch["hosts"] for launch in launches] == [1, count, 1]


def test_hosts_that_disagree_are_refused(workspace, recipe, tmp_path):
    differences = ["optimizer.learning_rate=0.5", f"data.corpora.small.path={workspace}/big"]
    with Hosts(["train", recipe, "--out", tmp_path / "run"], own={1: differences}) as job:
        assert job.statuses() == [2, 2]
        assert all(part in job.log(1) for part in ("optimizer.learning_rate", "contents of the corpus.small"))
    assert not (tmp_path / "run/run.json").exists()
    own = {n: [tmp_path / str(n)] for n in (0, 1)}
    with Hosts(["train", recipe, "--out"], before={1: IMPATIENT}, own=own) as job:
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
