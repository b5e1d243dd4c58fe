"""XLA's options for the step: the defaults, the recipe's and the environment's."""

import re

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm import load_recipe
from llm.config.model import Execution
from llm.distributed import mesh as distributed_mesh
from llm.distributed.chips import CHIPS
from llm.planning import targets
from llm.planning.targets import parse_target
from llm.training import xla_flags
from tests.helpers import mesh

SCANNED = Execution(layers="scan")


def defaults(name, execution=SCANNED):
    target = parse_target(name)
    return xla_flags.defaults(target.platform, target.device_kind, target.devices, target.slices, execution)


@pytest.mark.smoke
def test_xla_takes_every_default_under_one_of_its_names():
    wanted = xla_flags.PLATFORMS["cpu"] | defaults("h100-8", SCANNED.replace(fp8=True))
    assert len(xla_flags.accepted(mesh(), wanted)) == len(wanted)


@pytest.mark.smoke
def test_xla_knows_the_options_that_a_recipe_may_set():
    patterns = xla_flags.ALLOWED["cpu"] | xla_flags.ALLOWED["gpu"]
    values = "false", "256", "FUSION,CUDNN", "CPU_SCHEDULER_TYPE_CONCURRENCY_OPTIMIZED"
    texts = [f"{name}={x}" for name, pattern in patterns.items() for x in values if re.fullmatch(pattern, x)]
    wanted = xla_flags.parse_options(texts, "cpu") | xla_flags.parse_options(texts, "gpu")
    assert len(xla_flags.accepted(mesh(), wanted)) == len(patterns)


@pytest.mark.parametrize(
    "name", [pytest.param("h100-16", marks=pytest.mark.cuda), pytest.param("v6e-4x2", marks=pytest.mark.tpu)]
)
def test_the_compiler_of_absent_devices_is_the_one_asked(name):
    absent = distributed_mesh.make_mesh({"data": 2, "fsdp": -1}, targets.absent_devices(parse_target(name)))
    assert len(xla_flags.step_options(absent, SCANNED)) == len(defaults(name))
    assert xla_flags.accepted(absent, {"xla_retired": True}) == {}


def test_tpus_get_options_by_chip_and_for_several_slices():
    assert defaults("v4-8")["xla_enable_async_collective_permute"]
    assert defaults("v6e-1") == {"xla_tpu_scoped_vmem_limit_kib": 98304}
    assert "xla_tpu_enable_async_collective_fusion" in defaults("v5e-8").keys() - defaults("v5p-8").keys()
    assert "xla_tpu_enable_ici_ag_pipelining" not in defaults("v5p-8", Execution(layers="unroll"))
    assert all("data_parallel" in name for name in defaults("v5p-8x2").keys() - defaults("v5p-8").keys())
    assert defaults("v5p-8x2") != defaults("v5p-8")


@pytest.mark.parametrize("chip", CHIPS)
def test_a_recipe_can_override_every_default_of_an_accelerator(chip):
    name = f"{chip}-16" if CHIPS[chip].capability else f"{chip}-16x2"
    wanted = defaults(name, SCANNED.replace(fp8=True))
    texts = xla_flags.format_options(wanted)
    assert xla_flags.parse_options(texts, parse_target(name).platform) == wanted


def test_a_retired_option_is_left_out_and_logged(monkeypatch, caplog):
    monkeypatch.setitem(xla_flags.PLATFORMS, "cpu", {"xla_retired": True, "xla_cpu_prefer_vector_width": 128})
    assert xla_flags.step_options(mesh(), SCANNED) == {"xla_cpu_prefer_vector_width": 128}
    assert "xla_retired" in caplog.text


def test_the_recipe_wins_over_the_defaults_and_the_environment_over_both(monkeypatch, tmp_path):
    jax.devices()  # XLA reads the variable once
    name = "xla_cpu_copy_insertion_use_region_analysis"
    given = f"execution.xla_options=[{name}=false, xla_tpu_scoped_vmem_limit_kib=1]"
    execution = load_recipe("gpt-tiny", [given]).execution
    assert xla_flags.step_options(mesh(), execution) == xla_flags.PLATFORMS["cpu"] | {name: False}
    (tmp_path / "flags").write_text(f"--{name}=true\n")
    for variable, value in [
        ("XLA_FLAGS", f"--xla_dump_to=x --{name}=true"),
        ("XLA_FLAGS", str(tmp_path / "flags")),
        ("LIBTPU_INIT_ARGS", f"--no{name}"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            left = xla_flags.step_options(mesh(), execution)
            assert left.keys() == xla_flags.PLATFORMS["cpu"].keys() - {name}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("xla_dump_to=dumped", "XLA_FLAGS"),
        ("xla_gpu_enable_triton_gem=true", "Did you mean 'xla_gpu_enable_triton_gemm'"),
        ("xla_gpu_enable_triton_gemm=yes", "true|false"),
        ("xla_gpu_enable_command_buffer", "=VALUE"),
    ],
)
def test_a_run_refuses_other_options(cli, recipe, tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli("train", recipe, f"execution.xla_options={text}", "--out", "run", status=2).err
    assert not (tmp_path / "dumped").exists()


@settings(max_examples=30)
@given(st.data())
def test_no_allowed_value_can_be_a_path_or_a_second_flag(data):
    pattern = data.draw(st.sampled_from([p for each in xla_flags.ALLOWED.values() for p in each.values()]))
    assert re.fullmatch(r"[\w,]*", data.draw(st.from_regex(pattern, fullmatch=True)))
