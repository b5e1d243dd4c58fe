"""Fresh weights carry the names of their axes and their role; here those are put on and taken off.

The maximal update parametrisation (Yang et al. 2022, Table 8), laid over fresh weights.

A constant that multiplies a weight's output equals the same constant on its first values and on its steps. So
only the logits get a factor when the model runs (`ModelConfig.logit_factor`), as a tied table serves twice.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct, traverse_util
from flax.core import meta

from llm.config.model import ModelConfig
from llm.distributed import sharding
from llm.types import ParamInfo, Params

Dims = tuple[tuple[str | None, int], ...]  # each axis's name in `sharding.AXES`, and its length

_ADDED_TO_QUERIES = ("content_bias", "distance_bias", "type_bias")


class Param(struct.PyTreeNode, meta.AxisMetadata[Any]):
    value: Any
    axes: tuple[str | None, ...] = struct.field(pytree_node=False)
    role: ParamInfo = struct.field(pytree_node=False)

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> "Param":
        return self.replace(value=val)

    def add_axis(self, index: int, params: Any) -> "Param":
        return self.replace(axes=(None, *self.axes), role=dataclasses.replace(self.role, stacked=True))

    def remove_axis(self, index: int, params: Any) -> "Param":
        return self.replace(axes=self.axes[1:], role=dataclasses.replace(self.role, stacked=False))


def param(module: nn.Module, name: str, dims: Dims, init: Callable[..., jax.Array], inputs: int = 0) -> Any:
    """The array; Flax takes it out of its `Param`."""
    axes, shape = zip(*dims, strict=True)
    return module.param(
        name, lambda key: Param(init(key, shape, jnp.float32), axes, ParamInfo(False, inputs))
    )


def _map(function: Callable[[Param], Any], tree: Any) -> Params:
    """A plain array, from a head written outside the package, is replicated."""

    def apply(leaf: Any) -> Any:
        if not isinstance(leaf, Param):
            leaf = Param(leaf, (None,) * leaf.ndim, ParamInfo(False, max(0, leaf.ndim - 1)))
        return function(leaf)

    return jax.tree.map(apply, tree, is_leaf=lambda leaf: isinstance(leaf, Param))


def unboxed(tree: Any) -> Params:
    return _map(Param.unbox, tree)


def param_infos(tree: Any) -> Params:
    return _map(lambda leaf: leaf.role, tree)


def shapes(tree: Any, mesh: jax.sharding.Mesh | None) -> Params:
    """Each weight's shape, type and (given a mesh) sharding."""

    def describe(leaf: Param) -> jax.ShapeDtypeStruct:
        split = sharding.named(mesh, leaf.axes, leaf.value.shape) if mesh else None
        return jax.ShapeDtypeStruct(leaf.value.shape, leaf.value.dtype, sharding=split)

    return _map(describe, tree)


def apply_mup(config: ModelConfig, named: Any, readout: tuple[str, ...] = ()) -> Any:
    """Of a Transformer's weights, or of a head's whose last matrix is at the path `readout`."""
    if (mup := config.mup) is None:
        return named
    growth, by_fan_in = config.growth, config.init == "fan_in"

    def scale(path: tuple[Any, ...], leaf: Param) -> Param:
        """`size` is what the first values lack, and `multiplier` goes on them and on every step."""
        owner, name = ("", *path)[-2:]
        hidden = name == "kernel" and path != readout
        size, multiplier = growth**-0.5 if hidden else 1.0, 1.0
        if by_fan_in and (name == "kernel" or owner == "unembedding" or name == "bucket_bias"):
            size *= growth**0.5  # undoes the 1 / √inputs that they came with
        if path == readout:
            multiplier = 1 / growth
        elif owner == "embedding" and config.scale_embeddings:
            multiplier = growth**-0.5
        elif owner == "query" or name in _ADDED_TO_QUERIES:  # scores fall with the head's width, not its root
            wider, scaled = leaf.value.shape[-1] / mup.base_head_width, config.stacks[path[0]].scale_scores
            multiplier = wider**-0.5 if scaled else 1 / wider
            size *= wider**0.5 if by_fan_in and not scaled else 1
        role = dataclasses.replace(leaf.role, growth=growth if hidden else 1.0, multiplier=multiplier)
        return leaf.replace(value=leaf.value * (size * multiplier), role=role)

    return traverse_util.path_aware_map(scale, named)
