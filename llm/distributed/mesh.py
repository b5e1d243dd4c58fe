"""The device mesh: the sizes of its axes, and where each device lies on them."""

import collections
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from llm.errors import UserError

log = logging.getLogger(__name__)


def make_mesh(sizes: Mapping[str, Any], devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh over all the devices. A size of -1 takes those that the others leave; `auto` counts slices.

    `sizes` goes from the axis that talks least to the one that talks most, and so gets the closest devices.
    """
    devices = devices or jax.devices()
    sizes = mesh_sizes(sizes, len(devices), slice_count(devices), f"{devices[0].platform} device(s) here")
    return Mesh(arrange(sizes, devices), tuple(sizes), (AxisType.Auto,) * len(sizes))


def mesh_sizes(sizes: Mapping[str, Any], count: int, slices: int, described: str) -> dict[str, int]:
    """The size of each axis over `count` devices, which an error calls `described`."""
    sizes = {name: slices if size == "auto" else size for name, size in sizes.items()}
    fixed = math.prod(size for size in sizes.values() if size != -1)
    settled = {name: count // fixed if size == -1 else size for name, size in sizes.items()}
    if math.prod(settled.values()) != count:
        asked = " ".join(f"mesh.{name}={size}" for name, size in sizes.items())
        raise UserError(
            f"{asked} does not fit the {count} {described}. The sizes must "
            "multiply to that number; -1 takes the rest. On a CPU, JAX_NUM_CPU_DEVICES=4 gives four devices."
        )
    _check_slices(settled, slices)
    return settled


def _check_slices(sizes: Mapping[str, int], slices: int) -> None:
    if sizes.get("data", 1) % slices:
        raise UserError(
            f"mesh.data is {sizes['data']}, but the job has {slices} TPU slices, and only the data "
            f"axis may cross the slow network between them. Set mesh.data={slices}, or a multiple."
        )


def arrange(sizes: Mapping[str, int], devices: Sequence[Any]) -> np.ndarray:
    """The devices in the mesh's shape, with the slow network on the first axes."""
    shape, islands = tuple(sizes.values()), collections.Counter(map(_slice_or_node, devices))
    if devices[0].platform != "tpu":
        if len(islands) > 1 and any(count % sizes.get("tensor", 1) for count in islands.values()):
            log.warning(
                "mesh.tensor=%d does not divide a node's %d devices, so every layer waits for the network.",
                *(sizes["tensor"], min(islands.values())),
            )
        # Within a node all devices are equally close, so their order is all there is to choose.
        return np.array(sorted(devices, key=lambda d: (_slice_or_node(d), d.process_index, d.id))).reshape(
            shape
        )
    if len(islands) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    if len(set(islands.values())) > 1:
        counts = ", ".join(map(str, islands.values()))
        raise UserError(f"The TPU slices have {counts} devices. Use slices of one size.")
    _check_slices(sizes, len(islands))
    between = [len(islands) if name == "data" else 1 for name in sizes]
    within = [size // parts for size, parts in zip(shape, between, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)


def slices_or_nodes(devices: Sequence[Any]) -> list[list[Any]]:
    """The devices of each TPU slice, GPU node or CPU process."""
    return [
        [d for d in devices if _slice_or_node(d) == number]
        for number in sorted(set(map(_slice_or_node, devices)))
    ]


def slice_count(devices: Sequence[Any]) -> int:
    return len(slices_or_nodes(devices)) if devices[0].platform == "tpu" else 1


def _slice_or_node(device: Any) -> int:
    """Numbers the sets of devices that a fast network joins: TPU slices, GPU nodes or CPU processes."""
    number = None if device.platform == "cpu" else getattr(device, "slice_index", None)
    if number is None:
        return 0 if device.platform == "tpu" else device.process_index
    return number


def describe_mesh(mesh: jax.sharding.Mesh) -> str:
    sizes = ", ".join(f"{name} {size}" for name, size in mesh.shape.items())
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({sizes})"
