"""Where each device goes in a mesh that spans slices or nodes. The devices are stand-ins."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from llm import UserError
from llm.config.training import MESH_AXES
from llm.distributed import mesh, sharding


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    process_index: int
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


def shuffled(devices):
    return random.Random(0).sample(devices, len(devices))


def tpus(slices, torus=(2, 2, 4)):
    chips = itertools.product(range(slices), itertools.product(*map(range, torus)))
    return shuffled([Device(n, "tpu", "TPU v4", s, n // 4, xyz) for n, (s, xyz) in enumerate(chips)])


def gpus(nodes, each):
    """A process for each GPU, dealt to the nodes in turn, so that neither ids nor processes are in order."""
    return shuffled([Device(n, "gpu", "H100", n % nodes, n) for n in range(nodes * each)])


def test_the_sharding_rules_use_each_axis_of_the_mesh_and_no_other():
    assert {name for names in sharding.AXES.values() for name in names} == set(MESH_AXES)


def layout(devices, attribute, **sizes):
    sizes = dict.fromkeys(MESH_AXES, 1) | sizes
    grid = mesh.arrange(sizes, devices)
    assert grid.shape == tuple(sizes.values()) and set(grid.flat) == set(devices)
    return np.vectorize(lambda device: getattr(device, attribute))(grid)


def crossing_axes(slices):
    """The axes along which some device talks to another slice or node."""
    return [name for axis, name in enumerate(MESH_AXES) if np.diff(slices, axis=axis).any()]


@pytest.mark.parametrize(
    "sizes", [{"data": 2, "fsdp": 8, "tensor": 2}, {"data": 4, "fsdp": 2, "sequence": 2, "tensor": 2}]
)
def test_only_the_data_axis_crosses_tpu_slices(sizes):
    assert crossing_axes(layout(tpus(2), "slice_index", **sizes)) == ["data"]


def test_an_axis_may_be_shorter_than_a_side_of_the_torus():
    assert crossing_axes(layout(tpus(1, (4, 4, 4)), "slice_index", fsdp=32, tensor=2)) == []


def test_a_mesh_that_would_gather_weights_across_slices_is_refused():
    with pytest.raises(UserError, match=r"mesh.data is 1, but the job has 2 TPU slices.* Set mesh.data=2"):
        mesh.make_mesh({"data": 1, "fsdp": -1, "tensor": 1}, tpus(2))
    with pytest.raises(UserError, match="slices of one size"):
        mesh.make_mesh({"data": 2, "fsdp": -1}, [d for d in tpus(2) if d.id < 24])


@pytest.mark.parametrize(
    ("sizes", "axes"),
    [
        ({"data": 4, "fsdp": 4, "tensor": 2}, ["data"]),
        ({"fsdp": 4, "sequence": 2, "tensor": 4}, ["fsdp"]),
        ({"data": 2, "fsdp": 8, "tensor": 2}, ["data", "fsdp"]),
        ({"data": 2, "tensor": 16}, ["data", "tensor"]),
    ],
)
def test_the_outer_axes_cross_gpu_nodes(caplog, sizes, axes):
    assert crossing_axes(layout(gpus(4, 8), "slice_index", **sizes)) == axes
    assert ("does not divide a node's 8 devices" in caplog.text) == ("tensor" in axes)


def test_the_outer_axes_cross_cpu_processes():
    devices = shuffled([Device(n, "cpu", "cpu", 0, n % 2) for n in range(8)])
    assert crossing_axes(layout(devices, "process_index", fsdp=2, sequence=2, tensor=2)) == ["fsdp"]
