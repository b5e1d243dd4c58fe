"""ZeRO-1 (Rajbhandari et al. 2020): `mesh.data` shards the float32 parameters and the optimizer's state.

A step all-gathers one copy of the parameters for each replica, and reduce-scatters their gradients once.
Only matrices that train are sharded. Vectors are too small to be worth it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from llm.distributed import sharding
from llm.types import ParamInfo, Params, Trainable


def stored_shapes(objective: Trainable, mesh: Mesh | AbstractMesh) -> Params:
    """The shapes and shardings of all parameters between steps."""
    shapes, infos = objective.shapes(mesh), objective.param_infos()
    return shapes | jax.tree.map(_with_stored_sharding, infos, {name: shapes[name] for name in infos})


def trainable_shapes(objective: Trainable) -> Params | None:
    """The trainable parameters' stored shardings on the current mesh, with the types that the model reads."""
    if jax.sharding.get_abstract_mesh().empty:
        return None
    return jax.tree.map(_with_stored_sharding, objective.param_infos(), _replica_shapes(objective))


def gather(objective: Trainable, params: Params) -> Params:
    """All-gathers a replica's copy of the trainable parameters, each in the type that the model reads."""

    def gather_one(info: ParamInfo, like: Any, param: jax.Array) -> jax.Array:
        axis = _data_axis(info, like)
        if axis is None:
            return param

        def on_device(shard: jax.Array) -> jax.Array:
            return jax.lax.all_gather(shard.astype(like.dtype), "data", axis=axis, tiled=True)

        return sharding.per_device(on_device, _stored_spec(info, like), like.sharding.spec)(param)

    if sharding.shard_count("replicas") == 1:
        return params
    return jax.tree.map(gather_one, objective.param_infos(), _replica_shapes(objective), params)


def reduce_scatter(objective: Trainable, grads: Params) -> Params:
    """Sums gradients over their first axis, the replicas, into the stored parameters' shardings."""

    def reduce_one(info: ParamInfo, like: Any, parts: jax.Array) -> jax.Array:
        axis = _data_axis(info, like)

        def on_device(own: jax.Array) -> jax.Array:
            own = own[0].astype(sharding.sum_dtype(like.dtype))
            if axis is None:
                return jax.lax.psum(own, "data")
            return jax.lax.psum_scatter(own, "data", scatter_dimension=axis, tiled=True)

        in_spec = PartitionSpec("data", *like.sharding.spec)
        return sharding.per_device(on_device, in_spec, _stored_spec(info, like))(parts).astype(jnp.float32)

    return jax.tree.map(reduce_one, objective.param_infos(), _replica_shapes(objective), grads)


def shard_as_replica(objective: Trainable, params: Params) -> Params:
    """Constrains parameters to the shardings of a replica's copy."""
    shapes = _replica_shapes(objective)
    return jax.tree.map(lambda like, x: sharding.split_as(x, like.sharding.spec), shapes, params)


def shard_as_stored(objective: Trainable, grads: Params) -> Params:
    """Constrains gradients to the stored parameters' shardings; inside a replica, to those of its copy."""

    def constrain(info: ParamInfo, like: Any, grad: jax.Array) -> jax.Array:
        return sharding.split_as(grad, _stored_spec(info, like))

    if jax.sharding.get_abstract_mesh().shape.get("data", 1) == 1:
        return grads
    return jax.tree.map(constrain, objective.param_infos(), _replica_shapes(objective), grads)


def _replica_shapes(objective: Trainable) -> Params:
    """The shapes, types and shardings of a replica's copy on the current mesh."""
    shapes, dtypes = objective.shapes(jax.sharding.get_abstract_mesh()), objective.dtypes()
    return {
        name: jax.tree.map(lambda x, dtype: x.update(dtype=dtype), shapes[name], dtypes[name])
        for name in objective.param_infos()
    }


def _with_stored_sharding(info: ParamInfo, like: Any) -> Any:
    return like.update(sharding=NamedSharding(like.sharding.mesh, _stored_spec(info, like)))


def _stored_spec(info: ParamInfo, like: Any) -> PartitionSpec:
    """`data` comes last on its axis, so that gathering over it gives a device its own shard of the copy."""
    entries = list(like.sharding.spec)
    axis = _data_axis(info, like)
    if axis is not None:
        entries[axis] = sharding.joined(entries[axis], "data")
    return PartitionSpec(*entries)


def _data_axis(info: ParamInfo, like: Any) -> int | None:
    """The first axis of a matrix, after its batch axes, that the replicas can shard evenly."""
    replicas = sharding.shard_count("replicas", like.sharding.mesh)
    if replicas == 1 or not info.inputs:
        return None
    shard = like.sharding.shard_shape(like.shape)
    return next((axis for axis in range(info.batch_dims, like.ndim) if shard[axis] % replicas == 0), None)
