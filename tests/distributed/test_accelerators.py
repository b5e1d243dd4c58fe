"""A job that was given accelerators uses all of them, or stops. The machine and its devices are made up."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from llm import UserError
from llm.distributed import accelerators, gpus, hosts, runtime
from llm.errors import Fault

HEALTHY = {"found": 0, "files": 8, "plugin": 13, "driver": 13, "chips": 0, "error": None}


@pytest.fixture
def check(monkeypatch, tmp_path):
    def run(environment, **changes):
        machine = SimpleNamespace(**HEALTHY | changes)
        devices = [SimpleNamespace(platform="gpu")] * machine.found or [SimpleNamespace(platform="cpu")]

        def local_devices():
            if machine.error:
                raise machine.error
            return devices

        for number in range(machine.files):
            (tmp_path / f"nvidia{number}").touch()
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            patch.setattr(jax, "local_devices", local_devices)
            patch.setattr(gpus, "_DEVICES", tmp_path)
            patch.setattr(gpus, "driver_cuda", lambda: machine.driver)
            patch.setattr(accelerators, "_plugin_cuda", lambda: machine.plugin)
            patch.setattr(accelerators, "_platforms", environment.get("JAX_PLATFORMS", "").split)
            patch.setattr(accelerators, "_waived", False)
            chips = lambda: (machine.chips, None)  # noqa: E731
            patch.setattr(accelerators.hardware_utils, "num_available_tpu_chips_and_device_id", chips)
            accelerators.check()
        return True

    return run


EIGHT = {"LLM_ACCELERATORS": "gpu:8"}


@pytest.mark.parametrize(
    ("environment", "machine", "kind", "words"),
    [
        (EIGHT, {"plugin": None}, UserError, "CUDA plugin is not installed"),
        (EIGHT, {"driver": None}, UserError, "LD_LIBRARY_PATH; on GKE it is /usr/local/nvidia/lib64"),
        (EIGHT, {"driver": 12}, UserError, "install version 580 or later"),
        (EIGHT, {"files": 0}, UserError, "--gpus-per-node"),
        (EIGHT, {"error": RuntimeError("Outdated cuDNN")}, UserError, "JAX says: Outdated cuDNN"),
        (EIGHT, {"error": RuntimeError("CUDA_ERROR_UNKNOWN")}, Fault, "JAX says: CUDA_ERROR_UNKNOWN"),
        (EIGHT, {"found": 7}, Fault, "given 8 GPUs .* finds 7"),
        (EIGHT | {"CUDA_VISIBLE_DEVICES": "0,1"}, {"found": 2}, UserError, "hides the rest"),
        (EIGHT | {"CUDA_VISIBLE_DEVICES": ""}, {}, UserError, "hides every GPU"),
        ({"LLM_ACCELERATORS": "gpu:0"}, {}, UserError, "is not valid"),
        ({"LLM_ACCELERATORS": "tpu"}, {}, UserError, "given TPUs"),
        ({}, {"chips": 4, "files": 0}, (UserError, Fault), "given TPUs"),
        ({}, {"plugin": None}, UserError, "(?s)nvidia0.*set JAX_PLATFORMS=cpu"),
        ({"SLURM_JOB_GPUS": "0"}, {"files": 0}, UserError, "SLURM_JOB_GPUS=0"),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, {"found": 1}, Fault, "given 2 GPUs"),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, {"found": 1, "files": 1}, UserError, "has no more"),
        ({"JAX_PLATFORMS": "cuda"}, {"files": 0, "error": AssertionError()}, UserError, "may open no GPU"),
    ],
)
def test_a_job_without_its_accelerators_stops(check, environment, machine, kind, words):
    with pytest.raises(kind, match=words):
        check(environment, **machine)


@pytest.mark.parametrize(
    ("environment", "machine"),
    [
        (EIGHT, {"found": 8}),
        ({"LLM_ACCELERATORS": "gpu"}, {"found": 3}),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1a,2,-1,3"}, {"found": 2}),
        (EIGHT | {"JAX_PLATFORMS": "cpu"}, {}),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, {}),
        ({"CUDA_VISIBLE_DEVICES": "", "SLURM_GPUS_ON_NODE": "0"}, {}),
        ({}, {"files": 0, "plugin": None}),
    ],
)
def test_a_job_with_all_that_it_was_given_goes_on(check, environment, machine):
    assert check(environment, **machine)


def test_processes_must_have_equal_shares_of_a_hosts_gpus(check, monkeypatch):
    monkeypatch.setattr(gpus, "sharers", 3)
    with pytest.raises(UserError, match="3 processes cannot have equal shares of this host's 4"):
        check({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, found=1)


@pytest.mark.parametrize(("others_are_whole", "kind"), [(True, UserError), (False, Fault)])
def test_unequal_hosts_are_a_mistake_only_if_each_has_what_it_was_given(monkeypatch, others_are_whole, kind):
    monkeypatch.setattr(hosts, "count", lambda: 2)
    monkeypatch.setattr(hosts, "gather", lambda own: [own, others_are_whole])
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(process_index=n) for n in (0, 0, 1)])
    with pytest.raises(kind, match="Host 1 has 1 device"):
        accelerators.check(on_all_hosts=True)


@pytest.mark.parametrize(("platforms", "refused"), [(None, True), ("tpu,cpu", True), ("cpu", False)])
def test_one_host_of_a_tpu_pod_keeps_to_the_cpu(monkeypatch, caplog, platforms, refused):
    job = {"LLM_COORDINATOR": "127.0.0.1:1", "LLM_PROCESSES": "4", "LLM_PROCESS_ID": "0"}
    settings = jax.config.values | {"jax_platforms": platforms}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", job | {"LLM_ACCELERATORS": "tpu"})
        patch.setattr(jax, "config", SimpleNamespace(values=settings, update=settings.__setitem__))
        patch.setattr(hosts, "left_a_pod", False)
        patch.setattr(accelerators, "_waived", False)
        assert hosts.leave() and settings["jax_platforms"] == "cpu"
        with (
            pytest.raises(UserError, match="pod starts only on all") if refused else contextlib.nullcontext()
        ):
            accelerators.check()
        caplog.clear()
        runtime.stay_on_cpu()
        accelerators.check()
    assert not caplog.text


@pytest.mark.processes
def test_training_stops_with_the_reason_for_which_jax_drops_a_plugin(recipe, tmp_path):
    (plugin := tmp_path / "jax_plugins/xla_cuda13").mkdir(parents=True)
    (plugin / "__init__.py").write_text("def initialize(): raise RuntimeError('cuInit(0) failed: 303')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"JAX_PLATFORMS": "", "LLM_ACCELERATORS": "gpu:8", "PYTHONPATH": path}
    environment |= {"CUDA_VISIBLE_DEVICES": ""}  # should this machine have a GPU
    command = [sys.executable, "-m", "llm", "train", recipe, "--out", tmp_path / "run"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "JAX says: cuInit(0) failed: 303." in done.stderr
    assert not (tmp_path / "run").exists()
