"""Progress renews a job's restarts, waiting costs none, and a job that gets nowhere ends."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.launchers import supervisor, tpu_vm
from tests.helpers import thorough
from tests.launchers.hosts import FAKE_LLM, QUICK, SAVE, TRAIN, until
from tests.launchers.test_kubernetes import action, parts, variables


def copy_record(trained, run, saved):
    run.mkdir(exist_ok=True)
    (run / "run.json").write_text(
        json.dumps(json.loads((trained / "run.json").read_text()) | {"saved": saved})
    )


def launch(cli, launcher, act, command=QUICK, restarts=1, status=0):
    options = ["--program", FAKE_LLM, "--restarts", restarts, "--env", f"ACT={act}"]
    return cli("launch", *launcher.split(), *options, *command, status=status)


def test_on_one_machine_a_checkpoint_renews_the_restarts(cli, records, recipe, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    for start in range(1, 4):
        copy_record(trained, tmp_path / str(start), 1000 * start)
    act = f"cp {tmp_path}/$((start + 1))/run.json {tmp_path}/run; exit 69"
    launch(cli, "local", act, ["--", "train", recipe, "--out", tmp_path / "run"], status=69)
    assert len(records.starts()) == 3 + 1


# The time limit's warning reaches the script, which has scancel signal the tasks.
TIME_LIMIT = "kill -USR1 $BATCH_PID; until rm $RECORDS/cancelled 2>/dev/null; do :; done; kill $PPID; exit 75"
PREEMPTED = "kill $PPID; exit 75"


@pytest.mark.parametrize(
    ("act", "command", "statuses", "starts"),
    [
        ("exit 69", TRAIN, [69], 2),
        (f"((start == 5)) && exit; {SAVE}; exit 69", TRAIN, [0], 6),
        (f"((start)) || {SAVE}; exit 69", TRAIN, [75, 69], 4),
        (TIME_LIMIT, TRAIN, [75, 69], 2),
        (f"((start == 5)) && exit; ((start % 2)) && {SAVE}; {TIME_LIMIT}", TRAIN, [75] * 5 + [0], 6),
        (f"((start == 3)) && exit; {TIME_LIMIT}", QUICK, [75] * 3 + [0], 4),
        (f"((start == 3)) && exit; {PREEMPTED}", TRAIN, [75] * 3 + [0], 4),
        ("exit 75", QUICK, [75, 69], 2),
    ],
    ids=[
        "faults",
        "faults after checkpoints",
        "a node that falls sick",
        "time limits with nothing saved",
        "time limits with checkpoints",
        "time limits of a command without checkpoints",
        "preemptions at the start",
        "peers that never come",
    ],
)
def test_on_slurm(cli, records, tmp_path, monkeypatch, act, command, statuses, starts):
    monkeypatch.chdir(tmp_path)
    launch(cli, "slurm", act, command)
    assert (records.folder / "statuses").read_text().split() == list(map(str, statuses))
    assert len(records.starts()) == starts and os.listdir() == ["records"]


@pytest.fixture
def on_tpu(cli, records, monkeypatch):
    monkeypatch.setattr(tpu_vm, "RECONNECT_SECONDS", 0)
    return lambda act, **options: launch(cli, "tpu-vm --tpu pod", act, **options)


def test_on_a_tpu_a_checkpoint_renews_the_restarts(on_tpu, records):
    on_tpu(f"((id == 0 && start < 2)) && {SAVE}; exit 69", status=69)
    assert len(records.starts()) == 2 * (2 + 1)


def test_a_healthy_tpu_job_outlives_all_of_gclouds_attempts(on_tpu, records, monkeypatch):
    monkeypatch.setenv("DROP", "all")
    # The next two calls fail outright. Each process ends once the launcher has got through again.
    act = """touch $RECORDS/offline$id $RECORDS/$id-0/idle
        until (($(grep -cx ssh $RECORDS/submitted) > 3)); do sleep 0.05; done"""
    assert "Trying again" in on_tpu(act, restarts=0).err
    assert records.starts() == ["0-0", "1-0"]


def test_a_preempted_tpu_is_not_waited_for(on_tpu, records, monkeypatch):
    monkeypatch.setenv("DROP", "all")
    assert "pod is gone" in on_tpu("echo PREEMPTED >$RECORDS/state; idle", status=69).err


def test_waiting_for_a_tpu_worker_costs_no_restart(on_tpu, records):
    # After a fault, worker 1 is away for two starts, in which worker 0 waits for it in vain.
    on_tpu("((start)) || { touch $RECORDS/away-1{a,b}; exit 69; }; ((id || start == 3)) || exit 75")
    assert records.starts() == ["0-0", "0-1", "0-2", "0-3", "1-0", "1-1"]


EVENTS = st.sampled_from(["save", "fault", "lost peer", "eviction", "wait"])


@settings(max_examples=25)
@given(events=st.lists(EVENTS, max_size=12), restarts=st.integers(0, 3))
def test_pods_end_a_jobset_only_for_faults_in_a_row(trained, tmp_path_factory, events, restarts):
    """Two pods, of which the second to end is echoing the first."""
    run, step, in_a_row = tmp_path_factory.mktemp("run"), 0, 0
    copy_record(trained, run, step)
    for attempt, event in enumerate(events):
        if event == "save":
            step, in_a_row = step + 10, 0
            copy_record(trained, run, step)
            continue
        ends = {
            "fault": [(137, False), (134, True)],
            "lost peer": [(1, False), (69, False)],
            "eviction": [(137, True), (1, False)],
            "wait": [(75, False), (134, False)],
        }[event]
        ledger = supervisor.RestartLedger(str(run), "uid", str(attempt))
        statuses = [
            supervisor.pod_exit_status(status, signalled, ledger, restarts) for status, signalled in ends
        ]
        in_a_row += event in ("fault", "lost peer")
        if in_a_row > restarts:
            assert statuses[0] == 1
            assert (
                supervisor.pod_exit_status(69, False, supervisor.RestartLedger(str(run), "another", "0"), 1)
                == 75
            )
            return
        assert statuses == [75, 75]


def test_a_fault_that_cannot_be_noted_is_left_to_jobset_and_makes_no_folder(tmp_path):
    for run in (None, str(tmp_path / "run")):
        assert supervisor.pod_exit_status(1, False, supervisor.RestartLedger(run, "uid", "0"), 3) == 69
    assert not os.listdir(tmp_path)


def start_pod(body, environment):
    imports = "import os, sys, time\nfrom llm.launchers.supervisor import supervising_pod"
    program = f"{imports}\nwith supervising_pod():\n    {body}"
    return subprocess.Popen(
        [sys.executable, "-c", program], env=os.environ | environment, stdout=subprocess.PIPE
    )


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("sys.exit(1)", "FailJobSet"),  # as after a divergence
        ("1 / 0", "FailJobSet"),
        thorough("sys.exit(2)", "FailJobSet"),
        ("os._exit(1)", "RestartJobSet"),  # as JAX does when it loses a peer
        thorough("os.kill(os.getpid(), 9)", "RestartJobSet"),
        ("sys.exit(75)", "RestartJobSetAndIgnoreMaxRestarts"),
    ],
)
def test_jobset_acts_on_what_a_pod_exits_with(create, body, outcome):
    jobset = create(command=QUICK)
    environment = {name: value or "0" for name, value in variables(parts(jobset)[2]).items()}
    with start_pod(body, environment) as process:
        assert action(jobset, process.wait(), None) == outcome


@pytest.mark.processes
def test_a_spot_pod_that_has_no_time_to_save_costs_no_restart(trained, tmp_path):
    copy_record(trained, tmp_path, 10)
    environment = {
        supervisor.POD_RESTARTS: "0",
        supervisor.POD_RUN: str(tmp_path),
        supervisor.POD_JOBSET: "uid",
        supervisor.POD_ATTEMPT: "4",
    }
    body = "import signal; signal.signal(15, lambda *_: print(flush=True))"
    body += "; print(os.getpid(), flush=True); time.sleep(99)"
    with start_pod(body, environment) as process:
        child = int(process.stdout.readline())
        try:
            process.terminate()
            assert process.stdout.readline() == b"\n"
            until(lambda: list(tmp_path.glob("restarts/uid/4.*")))
        finally:
            process.kill()
            os.kill(child, signal.SIGKILL)
    assert (
        supervisor.pod_exit_status(134, False, supervisor.RestartLedger(str(tmp_path), "uid", "4"), 0) == 75
    )
    assert supervisor.pod_exit_status(134, False, supervisor.RestartLedger(str(tmp_path), "uid", "5"), 0) == 1
