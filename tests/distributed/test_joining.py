"""What JAX is asked to join, and how the GPUs of a host are dealt out."""

import os
import socket

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError
from llm.distributed import gpus, hosts, rendezvous

SLURM = {"SLURM_JOB_ID": "4096", "SLURM_STEP_NODELIST": "node[07-08]", "SLURM_NTASKS": "2"}
SLURM |= {"SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
OPEN_MPI = {"OMPI_MCA_orte_hnp_uri": "0.0;tcp://node07:1", "OMPI_COMM_WORLD_SIZE": "2"}
OPEN_MPI |= {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
EXPLICIT = {"LLM_COORDINATOR": "node07:61440", "LLM_PROCESSES": "2", "LLM_PROCESS_ID": "1"}


@pytest.fixture
def join(monkeypatch):
    """Returns what JAX is asked to join with. No name is looked up, and nothing connects."""
    monkeypatch.setattr(os, "environ", {"LLM_COORDINATOR": "auto"})
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [])
    monkeypatch.setattr(rendezvous, "delay_abort", lambda: None)
    monkeypatch.setattr(os, "sched_setscheduler", lambda *_: None, raising=False)

    def start(environment):
        settings = {}
        monkeypatch.setattr(jax.distributed, "initialize", lambda **given: settings.update(given))
        os.environ.update(environment)
        hosts.start()
        return settings

    return start


@pytest.mark.parametrize("environment", [SLURM, OPEN_MPI, EXPLICIT])
def test_no_scheduler_limits_a_process_to_one_gpu(join, environment):
    asked = join(environment)
    assert (asked["coordinator_address"], asked["num_processes"], asked["process_id"]) == (
        "node07:61440",
        2,
        1,
    )
    assert asked["cluster_detection_method"] == "deactivate" and "local_device_ids" not in asked


def test_auto_without_a_cluster_is_a_mistake(join):
    with pytest.raises(UserError, match="auto describes no job"):
        join({})


def test_a_command_for_one_process_waits_for_no_other(join):
    os.environ.update(SLURM)
    assert not hosts.leave() and rendezvous.COORDINATOR not in os.environ


@pytest.mark.parametrize(
    ("environment", "seconds"),
    [({}, 100), ({"LLM_COORDINATOR": "127.0.0.1:1"}, 20), ({"LLM_HEARTBEAT_SECONDS": "300"}, 300)],
)
def test_the_heartbeat_is_patient_over_a_network(join, environment, seconds):
    assert join(EXPLICIT | environment)["heartbeat_timeout_seconds"] == seconds


@pytest.mark.parametrize(("given", "seconds"), [("", 1800), ("7200", 7200)])
def test_jax_does_not_give_up_first(join, given, seconds):
    assert join(EXPLICIT | {"LLM_JOIN_SECONDS": given})["initialization_timeout"] > seconds


@pytest.mark.parametrize("variable", ["LLM_JOIN_SECONDS", "LLM_HEARTBEAT_SECONDS"])
@pytest.mark.parametrize("given", ["0", "-1", "1h", "9" * 12])
def test_a_time_that_is_none_is_refused(join, variable, given):
    with pytest.raises(UserError, match=f"{variable}=.* Give whole seconds"):
        join(EXPLICIT | {variable: given})


def test_a_name_that_does_not_resolve_yet_is_waited_for(join, monkeypatch):
    asked = []

    def look_up(host, port):
        asked.append(host)
        if len(asked) < 3:
            raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(rendezvous.time, "sleep", lambda _: None)
    assert join(EXPLICIT) and asked == ["node07"] * 3


def test_only_the_coordinator_is_taken_off_the_proxy(join):
    proxies = {"https_proxy": "http://127.0.0.1:1", "no_proxy": ".site"}
    join(SLURM | proxies)
    assert {name: value for name, value in os.environ.items() if "proxy" in name} == proxies | {
        "no_grpc_proxy": ".site,node07"
    }


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=12), st.integers(1, 3))
def test_each_gpu_goes_to_one_process(machines, each):
    taken = {machine: [] for machine in machines}
    for rank, machine in enumerate(machines):
        count, config = each * machines.count(machine), {}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpus, "sharers", 1)
            patch.setattr(jax.config, "update", config.__setitem__)
            patch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(4, 4 + count))))
            gpus.share(machines, rank)
        chosen = config.get("jax_cuda_visible_devices")
        own = list(map(int, chosen.split(","))) if chosen else list(range(count))
        assert len(own) == each
        taken[machine] += own
    assert all(own == list(range(each * machines.count(machine))) for machine, own in taken.items())


def test_tasks_that_slurm_confines_to_their_own_gpus_share_none(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "")

    def fingerprint(uuid, visible):
        monkeypatch.setattr(gpus, "_listed", lambda: [f"GPU 0: H100 (UUID: {uuid})"])
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return gpus.fingerprint()

    assert fingerprint("a", "0") == fingerprint("a", "0")
    assert len({fingerprint("a", "0"), fingerprint("b", "0"), fingerprint("a", "1")}) == 3
