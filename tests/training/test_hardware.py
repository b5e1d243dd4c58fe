"""The table of chips, against JAX's own figures, and as targets of `llm plan`."""

import pytest

from llm.distributed import chips
from llm.planning.targets import parse_target


@pytest.mark.parametrize("name", ["v4", "v5e", "v5p", "v6e", "tpu7x"])
def test_a_tpu_s_figures_are_those_that_jax_has(name):
    from jax._src.pallas.mosaic import tpu_info

    chip = chips.CHIPS[name]
    (version,) = {tpu_info.chip_version_from_device_kind(kind) for kind in chip.kinds}
    cores = 2 if name in ("v4", "v5p") else 1
    core = tpu_info.get_tpu_info_for_chip(version, cores)
    assert chip.teraflops * 1e12 == pytest.approx(cores * core.bf16_ops_per_second, rel=0.01)
    assert chip.memory_gib * 2**30 == pytest.approx(cores * core.hbm_capacity_bytes, rel=0.02)


def test_no_kind_names_two_chips():
    assert all(chips.chip_of(kind) is chip for chip in chips.CHIPS.values() for kind in chip.kinds)


@pytest.mark.parametrize(
    ("name", "size", "slices"),
    [("h100-3", 3, 1), ("h100-nvl-8", 2, 4), ("gh200-16", 4, 4), ("gb200-72", 72, 1), ("gb200-128", 64, 2)],
)
def test_gpus_come_in_the_groups_that_nvlink_joins(name, size, slices):
    assert (parse_target(name).slice_size, parse_target(name).slices) == (size, slices)


@pytest.mark.parametrize("target", ["tpu7x-32", "gb200-128"])
def test_the_newest_chips_have_plans(cli, target):
    assert cli("plan", "gpt3-1.3b", "--target", target, "--json").json["fits"]
