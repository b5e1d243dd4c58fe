"""The device mesh, and the one table that says how each named axis of an array is split over it."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

log = logging.getLogger(__name__)


AXES: dict[str, tuple[str, ...]] = {
    "replicas": ("data",),
    "batch": ("data", "fsdp"),
    "length": ("sequence",),
    "stream_length": ("sequence", "tensor"),  # of the residual stream, and so of the norms
    "tokens": ("data", "fsdp", "sequence"),  # of partial sums over rows and their length
    "heads": ("tensor",),
    "attending_heads": ("tensor", "sequence"),  # inside attention, where a device needs whole rows
    "kv_heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),  # of logits
    "width": ("fsdp", "sequence"),  # of a weight matrix
    # Tables are stored split by width, since a vocabulary rarely divides evenly. So they need no padding.
    "table_width": ("tensor", "fsdp", "sequence"),
    "lookup_width": ("tensor",),
}

# A ring rounds its sum at every hop, so the error of a bfloat16 sum grows with the root of the devices.
MOST_FOR_BFLOAT16_SUMS = 64

Axes = Sequence[str | None]


def _sizes(mesh: Mesh | AbstractMesh | None = None) -> dict[str, int]:
    """Of the mesh's axes, without those that `per_replica` or `per_device` has already split."""
    mesh = mesh or jax.sharding.get_abstract_mesh()
    return {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}


def is_split() -> bool:
    """Whether the compiler has more than one device to share out the present computation over."""
    return math.prod(_sizes().values()) > 1


def shard_count(axis: str, mesh: Mesh | AbstractMesh | None = None) -> int:
    """Into how many parts the mesh (by default the current one) splits a named axis."""
    sizes = _sizes(mesh)
    return math.prod(sizes.get(name, 1) for name in AXES[axis])


def sum_dtype(dtype: Any, mesh: Mesh | AbstractMesh | None = None) -> Any:
    """The type in which devices sum the gradient of a weight that they compute with in `dtype`."""
    shape = (mesh or jax.sharding.get_abstract_mesh()).shape
    devices = math.prod(shape.get(name, 1) for name in AXES["tokens"])
    return jnp.dtype(jnp.float32 if devices > MOST_FOR_BFLOAT16_SUMS else dtype)


def row_numbers(rows: int) -> jax.Array:
    """Of the sequences in an array with so many, within the whole microbatch. Not for `per_device`."""
    if "data" in jax.sharding.get_abstract_mesh().manual_axes:
        return jax.lax.axis_index("data") * rows + jnp.arange(rows)
    return jnp.arange(rows)


def on_cpu() -> bool:
    """Whether the current mesh, or without one the default device, is of CPUs."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device.device_kind if device else jax.default_backend()) == "cpu"


def on_one_cpu() -> bool:
    return on_cpu() and jax.sharding.get_abstract_mesh().size <= 1


def spec(axes: Axes, shape: Sequence[int], mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    """How to split an array. It is replicated over a mesh axis that does not divide it."""
    sizes = _sizes(mesh)
    parts = []
    for axis, length in zip(axes, shape, strict=True):
        names = []
        for name in AXES[axis] if axis else ():
            if sizes.get(name, 1) > 1 and length % sizes[name] == 0:
                names.append(name)
                length //= sizes[name]
        parts.append(tuple(names) or None)
    return PartitionSpec(*parts)


def joined(*splits: Any) -> tuple[str, ...] | None:
    """The entry of a spec for one axis that is split over the mesh axes of several entries."""
    return sum(((split,) if isinstance(split, str) else split or () for split in splits), ()) or None


def named(mesh: Mesh, axes: Axes, shape: Sequence[int]) -> NamedSharding:
    return NamedSharding(mesh, spec(axes, shape, mesh))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Fixes the split of an intermediate array on the current mesh. The compiler pads an odd length."""
    parts = shard_count("length")
    shape = [parts if axis == "length" and n > parts else n for axis, n in zip(axes, x.shape, strict=True)]
    return split_as(x, spec(axes, shape))


def split_as(x: jax.Array, split: PartitionSpec) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, split) if is_split() else x


def along_length(x: jax.Array, *axes: str | None) -> jax.Array:
    """`constrain`, on a mesh that splits the length. On any other, the compiler needs no hint here."""
    return constrain(x, *axes) if shard_count("length") > 1 else x


def shard_residual(x_BTD: jax.Array) -> jax.Array:
    """Sequence parallelism (Korthikanti et al. 2022): `tensor` splits the residual stream's length too.

    A length that it does not divide, as in decoding, stays whole along `tensor`.
    """
    divides = x_BTD.shape[1] % shard_count("stream_length") == 0
    return constrain(x_BTD, "batch", "stream_length" if divides else "length", None)


def gather_residual(x_BTD: jax.Array) -> jax.Array:
    """Gathers over `tensor` what was computed on the residual stream's parts, for the matmuls."""
    if shard_count("stream_length") == shard_count("length"):
        return x_BTD
    return constrain(shard_residual(x_BTD), "batch", "length", None)


def scatter_residual(y_BTD: jax.Array) -> jax.Array:
    """The transpose of `gather_residual`: scatters a matmul's sum over `tensor`, and gathers its gradient."""
    if shard_count("stream_length") == shard_count("length"):
        return y_BTD
    # Without the first step the compiler would gather the matmul's input over `sequence`.
    return shard_residual(along_length(y_BTD, "batch", "length", None))


def padded(x: jax.Array, axis: int, parts: int) -> jax.Array:
    """With zeros at the end of an axis, so that it splits evenly."""
    extra = -x.shape[axis] % parts
    return jnp.pad(x, [(0, extra * (n == axis)) for n in range(x.ndim)]) if extra else x


def per_device(function: Any, in_specs: Any, out_specs: Any) -> Any:
    """Runs a kernel on each device's own part of its arguments."""
    if not is_split():
        return function
    return jax.shard_map(
        function, in_specs=in_specs, out_specs=out_specs, axis_names=set(_sizes()), check_vma=False
    )


def per_replica(function: Any, in_specs: Any) -> Any:
    """Runs a function as if the mesh had no `data` axis. Each result gains a first axis, the replicas."""
    names = {"data"} if math.prod(_sizes().values()) > shard_count("replicas") else set(_sizes())

    def stacked(*arguments: Any) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], function(*arguments))

    return jax.shard_map(
        stacked, in_specs=in_specs, out_specs=PartitionSpec("data"), axis_names=names, check_vma=False
    )


def microbatch_shardings(mesh: Mesh, batch: Any) -> Any:
    """For a tree of arrays shaped (microbatches, rows, ...)."""
    return jax.tree.map(lambda x: named(mesh, (None, "batch", *[None] * (x.ndim - 2)), x.shape), batch)
