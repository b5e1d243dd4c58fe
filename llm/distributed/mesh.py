"""The device mesh: the sizes of its axes, and where each device lies on them.

The axes are the fields of `config.training.MeshConfig`, and `sharding.AXES` says what each one splits.
"""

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

    `sizes` goes from the axis that communicates least to the one that communicates most, which gets the
    closest devices.
    """
    devices = devices or jax.devices()
    sizes = mesh_sizes(sizes, len(devices), slice_count(devices), f"{devices[0].platform} device(s) here")
    return Mesh(arrange(sizes, devices), tuple(sizes), (AxisType.Auto,) * len(sizes))


def describe_mesh(mesh: Mesh) -> str:
    sizes = ", ".join(f"{name} {size}" for name, size in mesh.shape.items())
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({sizes})"


def mesh_sizes(sizes: Mapping[str, Any], count: int, slices: int, described: str) -> dict[str, int]:
    """The size of each axis over `count` devices, which an error calls `described`."""
    sizes = {name: slices if size == "auto" else size for name, size in sizes.items()}
    fixed = math.prod(size for size in sizes.values() if size != -1)
    resolved = {name: count // fixed if size == -1 else size for name, size in sizes.items()}
    if math.prod(resolved.values()) != count:
        asked = " ".join(f"mesh.{name}={size}" for name, size in sizes.items())
        raise UserError(
            f"{asked} does not fit the {count} {described}. The sizes must "
            "multiply to that number; -1 takes the rest. On a CPU, JAX_NUM_CPU_DEVICES=4 gives four devices."
        )
    _check_slices(resolved, slices)
    return resolved


def _check_slices(sizes: Mapping[str, int], slices: int) -> None:
    if sizes.get("data", 1) % slices:
        raise UserError(
            f"mesh.data is {sizes['data']}, but the job has {slices} TPU slices, and only the data "
            f"axis may cross the slow network between them. Set mesh.data={slices}, or a multiple."
        )


def arrange(sizes: Mapping[str, int], devices: Sequence[Any]) -> np.ndarray:
    """The devices in the mesh's shape, with the slow network (DCN) on the first axes."""
    shape = tuple(sizes.values())
    counts = list(collections.Counter(map(_slice_or_node, devices)).values())
    if devices[0].platform != "tpu":
        tensor = sizes.get("tensor", 1)
        if len(counts) > 1 and any(count % tensor for count in counts):
            log.warning(
                "mesh.tensor=%d does not divide a node's %d devices, so every layer waits for the network.",
                tensor,
                min(counts),
            )
        # Within a node all devices are equally close, so their order is all there is to choose.
        in_order = sorted(devices, key=lambda d: (_slice_or_node(d), d.process_index, d.id))
        return np.array(in_order).reshape(shape)

    if len(counts) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    if len(set(counts)) > 1:
        raise UserError(f"The TPU slices have {', '.join(map(str, counts))} devices. Use slices of one size.")
    _check_slices(sizes, len(counts))
    dcn_shape = [len(counts) if name == "data" else 1 for name in sizes]
    ici_shape = [size // parts for size, parts in zip(shape, dcn_shape, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(ici_shape, dcn_shape, devices, allow_split_physical_axes=True)


def first_slice(devices: Sequence[Any]) -> list[Any]:
    """The devices of the first TPU slice, GPU node or CPU process."""
    first = min(map(_slice_or_node, devices))
    return [device for device in devices if _slice_or_node(device) == first]


def slice_count(devices: Sequence[Any]) -> int:
    """The number of TPU slices, or 1 on other platforms."""
    return len(set(map(_slice_or_node, devices))) if devices[0].platform == "tpu" else 1


def _slice_or_node(device: Any) -> int:
    """Numbers the sets of devices that a fast network joins: TPU slices, GPU nodes or CPU processes."""
    number = None if device.platform == "cpu" else getattr(device, "slice_index", None)
    if number is None:
        return 0 if device.platform == "tpu" else device.process_index
    return number
