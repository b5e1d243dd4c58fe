"""LoRA (Hu et al. 2021): a frozen matrix W acts as W + scale · A · B, and only A and B train.

Adapters stand beside the backbone, in a tree of the same names. Tokens that are new to the model get rows
that are added to those of its tables.
"""

import dataclasses
import math
import typing
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from llm.config.finetune import LoraConfig, Projection
from llm.errors import UserError
from llm.model.params import Param
from llm.types import Array, ParamInfo, Params

ADAPTERS = "adapters"
_TABLES = ("embedding", "unembedding")


@dataclasses.dataclass(frozen=True)
class Lora:
    config: LoraConfig
    tokens: Sequence[int] = ()
    """The ids whose rows train."""

    def named_weights(self, backbone: Params, key: Array) -> Params:
        """From the backbone's `Param` shapes. B starts at 0, so the model starts as it was."""
        found: dict[tuple[str, ...], Any] = {}
        for number, (path, leaf) in enumerate(sorted(traverse_util.flatten_dict(backbone).items())):
            if leaf.role.stacked and path[-1] == "kernel" and path[-2] in self.config.matrices:
                (layers, *shape), rank = leaf.value.shape, self.config.rank
                inputs, outputs = math.prod(shape[: leaf.role.inputs]), math.prod(shape[leaf.role.inputs :])
                a = jax.random.uniform(jax.random.fold_in(key, number), (layers, inputs, rank), minval=-1)
                for name, value in {"a": a * inputs**-0.5, "b": jnp.zeros((layers, rank, outputs))}.items():
                    found[*path[:-1], name] = Param(value, (None, None, None), ParamInfo(True, 1))
        if absent := sorted(set(self.config.matrices) - {path[-2] for path in found}):
            owners = {name for path in traverse_util.flatten_dict(backbone) for name in path}
            has = ", ".join(name for name in typing.get_args(Projection) if name in owners)
            raise UserError(
                f"This model has no '{absent[0]}' matrix. Set finetune.lora.matrices to some of {has}."
            )
        for table in (name for name in _TABLES if name in backbone and self.tokens):
            width = backbone[table]["embedding"].value.shape[1]
            found[table, "rows"] = Param(
                jnp.zeros((len(self.tokens), width)), (None, None), ParamInfo(False, 1)
            )
        return traverse_util.unflatten_dict(found)

    def applied(self, params: Params, merge: bool = False) -> Params:
        """The adapted backbone. Unless merged, A and B go beside W, so that no gradient as large is made."""
        backbone, own = (traverse_util.flatten_dict(params[name]) for name in ("backbone", ADAPTERS))
        for (*owner, name), value in own.items():
            if name == "rows":
                table = backbone[*owner, "embedding"]
                backbone[*owner, "embedding"] = table.at[jnp.asarray(self.tokens)].add(value)
            elif name == "a" and merge:
                backbone[*owner, "kernel"] = self.merged(backbone[*owner, "kernel"], value, own[*owner, "b"])
            elif not merge:
                backbone[*owner, "adapter", name] = value * self.config.scale if name == "b" else value
        return traverse_util.unflatten_dict(backbone)

    def merged(self, kernel: Array, a: Array, b: Array) -> Array:
        """Of one layer or of all, in NumPy or in JAX."""
        return kernel + (a @ (b * self.config.scale)).reshape(kernel.shape)
