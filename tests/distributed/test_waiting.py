"""Real processes that wait for each other, and survive each other. They compile nothing."""

import socket

import pytest

from testing.hosts import Hosts
from tests.helpers import thorough

pytestmark = pytest.mark.hosts
ABSENT = "raise SystemExit"
JOINED = """
import os, sys, time
from llm.cli.process import take_part
from llm.distributed import hosts, watchdog
take_part(True)
hosts.gather()
"""
SAYS_THAT_IT_WAITS = """
import jax, sys
initialize = jax.distributed.initialize
jax.distributed.initialize = lambda **given: print("waiting", flush=True) or initialize(**given)
"""


@pytest.mark.parametrize("present", [0, thorough(1)])
def test_a_host_whose_peers_do_not_come_exits_with_75(monkeypatch, present):
    monkeypatch.setenv("LLM_JOIN_SECONDS", "2")
    with Hosts(["train"], before={1 - present: ABSENT}) as job:
        assert job.statuses()[present] == 75
        assert "Stopped after 2 s, as not all 2 hosts have come" in job.log(present)


def test_a_signal_ends_the_wait():
    with Hosts(["generate"], before={0: SAYS_THAT_IT_WAITS, 1: "import time; time.sleep(1e6)"}) as job:
        job.until(lambda: job.log(0, "out"))
        job.processes[0].terminate()
        assert job.processes[0].wait(300) == 75


def test_hosts_join_past_a_proxy_and_share_out_their_gpus(monkeypatch):
    program = f"""
import os
os.environ |= dict(JAX_PLATFORMS="", CUDA_VISIBLE_DEVICES="4,5,6,7"){JOINED}
import jax
sys.exit(print(jax.config.values["jax_cuda_visible_devices"]))
"""
    with socket.socket() as proxy:  # which refuses every connection
        proxy.bind(("127.0.0.1", 0))
        for name in ("https_proxy", "http_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("LLM_JOIN_SECONDS", "120")
        with Hosts([], before=dict.fromkeys((0, 1), program)) as job:
            assert job.statuses() == [0, 0]
            assert [job.log(n, "out") + job.log(n) for n in (0, 1)] == ["0,1\n", "2,3\n"]


@pytest.mark.parametrize("victim", [0, thorough(1)])
def test_the_survivor_of_a_dead_host_exits_with_69(monkeypatch, victim):
    monkeypatch.setenv("LLM_HEARTBEAT_SECONDS", "8")
    programs = {victim: f"{JOINED}time.sleep(1); os._exit(9)", 1 - victim: f"{JOINED}time.sleep(1e6)"}
    with Hosts([], before=programs) as job:
        assert job.statuses()[1 - victim] == 69
        assert "another host or a device has failed" in job.log(1 - victim)


@pytest.mark.thorough
def test_an_error_beside_a_dead_host_is_a_fault_and_no_mistake(monkeypatch):
    monkeypatch.setenv("LLM_HEARTBEAT_SECONDS", "300")
    ready = f"{JOINED}hosts.store().blocking_key_value_get('llm/status/1/now', 300_000)\nhosts.gather()\n"
    fails = "time.sleep(1); watchdog._SILENT_TICKS = 1; watchdog.fail('No such file.', 2)"
    with Hosts([], before={0: ready + fails, 1: f"{ready}os._exit(9)"}) as job:
        assert job.statuses() == [69, 9]
        assert "No such file.\nThe likely cause: host 1" in job.log(0)


@pytest.mark.thorough
def test_hosts_with_unequal_devices_are_refused():
    check = """
from llm.cli.process import exiting_on_failure
from llm.distributed import runtime
with exiting_on_failure():
    runtime.configure(on_all_hosts=True)
"""
    more = "import os; os.environ['JAX_NUM_CPU_DEVICES'] = '2'"
    with Hosts([], before={0: JOINED + check, 1: more + JOINED + check}) as job:
        assert job.statuses() == [2, 2]
        assert "Host 0 has 1 device(s), and host 1 has 2" in job.log(0) + job.log(1)
