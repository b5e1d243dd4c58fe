"""ZeRO-1 (Rajbhandari et al. 2020): `mesh.data` splits the float32 weights and the optimizer's state.

A step gathers one copy of the weights for each replica, and reduce-scatters their gradients once.
Only matrices that train are split. Vectors are too small to be worth it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from llm.distributed import sharding
from llm.types import ParamInfo, Params, Trainable


def stored(objective: Trainable, mesh: Mesh | AbstractMesh) -> Params:
    """The shapes and shardings of all weights between steps."""
    shapes, param_infos = objective.shapes(mesh), objective.param_infos()

    def describe(role: ParamInfo, weight: Any) -> Any:
        return weight.update(sharding=NamedSharding(mesh, _stored_spec(role, weight)))

    return shapes | jax.tree.map(describe, param_infos, {name: shapes[name] for name in param_infos})


def described(objective: Trainable) -> Params | None:
    """The weights that train: their stored split on the current mesh, and the type that the model reads."""
    mesh = jax.sharding.get_abstract_mesh()

    def describe(role: ParamInfo, like: Any) -> Any:
        return like.update(sharding=NamedSharding(mesh, _stored_spec(role, like)))

    return None if mesh.empty else jax.tree.map(describe, objective.param_infos(), _copy(objective))


def gathered(objective: Trainable, params: Params) -> Params:
    """A replica's copy of the weights that train, each in the type in which the model reads it."""

    def gather(role: ParamInfo, like: Any, weight: jax.Array) -> jax.Array:
        axis = _data_axis(role, like)
        if axis is None:
            return weight

        def on_device(part: jax.Array) -> jax.Array:
            return jax.lax.all_gather(part.astype(like.dtype), "data", axis=axis, tiled=True)

        return sharding.per_device(on_device, _stored_spec(role, like), like.sharding.spec)(weight)

    if sharding.shard_count("replicas") == 1:
        return params
    return jax.tree.map(gather, objective.param_infos(), _copy(objective), params)


def as_in_a_replica(objective: Trainable, tree: Params) -> Params:
    """Holds weights or gradients to the split of a replica's copy."""
    return jax.tree.map(lambda like, x: sharding.split_as(x, like.sharding.spec), _copy(objective), tree)


def as_stored(objective: Trainable, tree: Params) -> Params:
    """Holds gradients to the split of the stored weights; inside a replica, to that of its copy."""

    def split(role: ParamInfo, like: Any, x: jax.Array) -> jax.Array:
        return sharding.split_as(x, _stored_spec(role, like))

    if jax.sharding.get_abstract_mesh().shape.get("data", 1) == 1:
        return tree
    return jax.tree.map(split, objective.param_infos(), _copy(objective), tree)


def summed(objective: Trainable, grads: Params) -> Params:
    """Sums gradients over their first axis, the replicas, into the split of the stored weights."""

    def add(role: ParamInfo, like: Any, parts: jax.Array) -> jax.Array:
        axis = _data_axis(role, like)

        def on_device(own: jax.Array) -> jax.Array:
            own = own[0].astype(sharding.sum_dtype(like.dtype))
            if axis is None:
                return jax.lax.psum(own, "data")
            return jax.lax.psum_scatter(own, "data", scatter_dimension=axis, tiled=True)

        specs = PartitionSpec("data", *like.sharding.spec), _stored_spec(role, like)
        return sharding.per_device(on_device, *specs)(parts).astype(jnp.float32)

    return jax.tree.map(add, objective.param_infos(), _copy(objective), grads)


def _copy(objective: Trainable) -> Params:
    """The shapes, types and shardings of a replica's copy on the current mesh."""
    shapes, dtypes = objective.shapes(jax.sharding.get_abstract_mesh()), objective.dtypes()
    return {
        name: jax.tree.map(lambda x, dtype: x.update(dtype=dtype), shapes[name], dtypes[name])
        for name in objective.param_infos()
    }


def _data_axis(role: ParamInfo, weight: Any) -> int | None:
    """The first axis of a layer's matrix that the replicas can share out evenly."""
    replicas = sharding.shard_count("replicas", weight.sharding.mesh)
    if replicas == 1 or not role.inputs:
        return None
    own = weight.sharding.shard_shape(weight.shape)
    return next((axis for axis in range(role.stacked, weight.ndim) if own[axis] % replicas == 0), None)


def _stored_spec(role: ParamInfo, weight: Any) -> PartitionSpec:
    """`data` comes last on its axis, so that gathering over it gives a device its own part of the copy."""
    parts, axis = list(weight.sharding.spec), _data_axis(role, weight)
    if axis is not None:
        parts[axis] = sharding.joined(parts[axis], "data")
    return PartitionSpec(*parts)
