"""The hardware that each launcher's flags ask for, and whether `--out` will outlive the job."""

import json

import pytest

from llm.launchers import slurm, tpu_vm
from llm.launchers.job import Hardware, parse_options
from llm.scaling import runner
from tests.launchers.hosts import IN_A_BUCKET, QUICK, TRAIN
from tests.launchers.test_arguments import LAUNCHERS, launch

pytestmark = pytest.mark.usefixtures("records")


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("flags", [[], ["--dry-run"]], ids=["submitted", "dry"])
def test_a_misspelt_key_is_refused(cli, records, launcher, flags):
    assert "stepz" in launch(cli, launcher, *flags, *IN_A_BUCKET, "train.stepz=3", status=2).err
    assert not records.starts()


@pytest.mark.parametrize(
    ("launcher", "flags", "devices"),
    [
        ("local", "--env JAX_PLATFORMS=cuda --env CUDA_VISIBLE_DEVICES=0,1,2,3", 4),
        ("slurm", "-o gres=gpu:4", 8),
        ("kubernetes", "--gpus 8", 16),
        ("kubernetes", "--tpu tpu7x:2x2x2", 16),
        ("tpu-vm", "", 8),
    ],
)
def test_the_mesh_must_fit_the_devices_asked_for(cli, launcher, flags, devices):
    rest = ["--dry-run", *flags.split(), *IN_A_BUCKET]
    launch(cli, launcher, *rest, f"mesh.tensor={devices}")
    assert f"{devices} device(s)" in launch(cli, launcher, *rest, f"mesh.tensor={2 * devices}", status=2).err


@pytest.mark.parametrize(
    ("options", "gpus", "chip", "told"),
    [
        ("gpus-per-node=8", 8, None, "gpu:8"),
        ("gpus-per-node=H100:4", 4, "h100", "gpu:4"),
        ("gpus-per-node=a100:2,h100:2", 4, None, "gpu:4"),
        ("gres=gpu", 1, None, "gpu:1"),
        ("gres=gpu:a100", 1, "a100", "gpu:1"),
        ("gres=gpu:2080ti:2", 2, "2080ti", "gpu:2"),
        ("gres=nvme:1,gpu:4", 4, None, "gpu:4"),
        ("gpus-per-task=2 nodes=1", 2, None, "gpu:2"),
        ("tres-per-task=cpu=8,gres/gpu:h200=2", 2, "h200", "gpu:2"),
        ("gpus=16", 8, None, "gpu"),
        ("gpus-per-socket=2", None, None, "gpu"),
        ("gres=gpumem:10", None, None, None),
        ("gpus-per-node=0", None, None, None),
    ],
)
def test_sbatchs_ways_to_ask_for_gpus(cli, records, options, gpus, chip, told):
    assert slurm.hardware(2, parse_options(options.split())) == Hardware(2, gpus, chip=chip)
    launch(cli, "slurm", *(f"--option={each}" for each in options.split()), *QUICK)
    assert records.environment("1-0").get("LLM_ACCELERATORS") == told


@pytest.mark.parametrize(("flags", "platforms"), [("", ""), ("--env JAX_PLATFORMS=cpu", "cpu")])
def test_a_gpu_job_does_not_inherit_the_login_nodes_platform(cli, records, monkeypatch, flags, platforms):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    launch(cli, "slurm", "-o", "gpus-per-node=8", *flags.split(), *QUICK)
    assert records.environment("0-0")["JAX_PLATFORMS"] == platforms


def test_sbatchs_variables_win_over_its_options(monkeypatch):
    monkeypatch.setenv("SBATCH_GPUS_PER_NODE", "4")
    assert slurm.hardware(2, {"gpus-per-node": "8"}).devices_per_host == 4


@pytest.mark.parametrize(
    ("options", "fix"), [("-o gpus=3", "equal"), ("-o nodes=1 -o gres=gpu:8", "per-task")]
)
def test_gpus_that_the_processes_cannot_share_out_are_refused(cli, options, fix):
    assert fix in launch(cli, "slurm", *options.split(), *TRAIN, status=2).err


@pytest.mark.parametrize(
    ("flags", "command", "gres", "told"),
    [
        ("-o partition=cpu", TRAIN, "", None),
        ("-o partition=mixed", TRAIN, "gpu:4", "gpu"),
        ("--env JAX_PLATFORMS=cpu", TRAIN, "gpu:4", None),
        ("", QUICK, "gpu:4", None),
    ],
)
def test_a_job_that_lands_on_gpus_unasked_must_use_them(
    cli, records, monkeypatch, flags, command, gres, told
):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("NODE_GRES", gres)
    launch(cli, "slurm", *flags.split(), *command)
    assert records.environment("0-0").get("LLM_ACCELERATORS") == told


@pytest.mark.parametrize("flags", ["", "-o partition=gpu"])
def test_training_on_the_cpus_of_a_gpu_partition_is_refused(cli, records, monkeypatch, flags):
    monkeypatch.delenv("JAX_PLATFORMS")
    assert "gpus-per-node" in launch(cli, "slurm", *flags.split(), *TRAIN, status=2).err
    assert not records.starts()


@pytest.mark.parametrize(
    ("kind", "devices", "chip"),
    [("v4-16", 4, "v4"), ("v5p-16", 4, "v5p"), ("v5litepod-8", 4, "v5e"), ("v3-16", None, None)],
)
def test_a_tpus_name_gives_its_devices(monkeypatch, kind, devices, chip):
    monkeypatch.setenv("TPU_TYPE", kind)
    assert tpu_vm.TpuVm("me@pod", {}).hardware() == Hardware(2, devices, chip=chip)


def test_runs_of_a_sweep_that_share_a_machine_see_different_gpus(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in runner._slots(2)] == ["4,5", "6,7"]


def test_a_sweeps_array_is_checked_too(cli, recipe):
    sweep = ["scaling", "sweep", recipe, "sweep.grid.train.seed=[0, 1]", "--slurm", "--dry-run"]
    assert "LLM_ACCELERATORS=gpu:1 " in cli(*sweep, "-o", "gpus=1").out
    assert "3 device(s)" in cli(*sweep, "mesh.tensor=2", "-o", "gpus=3", status=2).err
    assert "own disk" in cli(*sweep, "--processes", 2, "--out", "/dev/shm/no-such-sweep", status=2).err


def writing(out):
    return ["--", "data", "prepare", "in", "--tokenizer", "t.model", f"--out={out}"]


@pytest.mark.parametrize(
    ("launcher", "lasting", "lost"),
    [
        (
            "slurm",
            ["/lustre/c", "c", "gs://b/c", "/tmpfs/c"],
            ["/tmp/c", "/dev/shm/c", "/lustre/../var/tmp/c"],
        ),
        ("tpu-vm", ["/mnt/filestore/c", "gs://b/c"], ["c", "~/c", "/tmp/c"]),
        ("kubernetes", ["gs://b/c", "s3://b/c"], ["c", "/mnt/c", "/dev/shm/c"]),
    ],
)
def test_an_output_that_the_hosts_do_not_share_is_refused(cli, launcher, lasting, lost):
    for out in lasting:
        launch(cli, launcher, "--dry-run", *writing(out))
    for out in lost:
        assert f"--out {out} " in launch(cli, launcher, "--dry-run", *writing(out), status=2).err


def test_one_slurm_node_may_use_its_own_disk(cli):
    launch(cli, "slurm", "--dry-run", "-o", "nodes=1", *writing("/tmp/c"))


CLAIM = {"persistentVolumeClaim": {"claimName": "work"}}


@pytest.mark.parametrize(
    ("out", "volume", "mount", "problem"),
    [
        ("c", CLAIM, {"mountPath": "/workspace"}, None),
        ("/data/c", {"nfs": {"server": "nas", "path": "/"}}, {}, None),
        ("/data/c", {"hostPath": {"path": "/lustre"}}, {}, None),
        ("../data/c", CLAIM, {}, None),
        ("c", CLAIM, {}, "on no volume"),
        ("/data2/c", CLAIM, {}, "on no volume"),
        ("/data/../c", CLAIM, {}, "on no volume"),
        ("/data/scratch/c", CLAIM, {}, "emptyDir"),
        ("/data/c", {}, {}, "emptyDir"),
        ("/data/c", {"ephemeral": {}}, {}, "ephemeral"),
        ("/data/c", CLAIM, {"readOnly": True}, "read-only"),
        ("/data/c", {"hostPath": {"path": "/tmp/work"}}, {}, "own disk"),
        ("/data/c", {"gcePersistentDisk": {"pdName": "disk"}}, {}, "only one node"),
    ],
)
def test_a_pods_output_must_be_on_a_volume_that_lasts(cli, tmp_path, out, volume, mount, problem):
    mounts = [
        {"name": "scratch", "mountPath": "/data/scratch"},
        {"name": "work", "mountPath": "/data"} | mount,
    ]
    volumes = [{"name": "scratch", "emptyDir": {}}, {"name": "work"} | volume]
    patch = tmp_path / "patch.yaml"
    patch.write_text(json.dumps({"pod": {"volumes": volumes}, "container": {"volumeMounts": mounts}}))
    result = launch(
        cli, "kubernetes", "--dry-run", "--patch", patch, *writing(out), status=2 if problem else 0
    )
    assert problem is None or problem in result.err
