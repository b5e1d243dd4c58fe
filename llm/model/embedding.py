"""A table of vectors, for tokens, learned positions or types; and how a table travels between devices."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from llm.distributed import sharding
from llm.model.params import param


class Embedding(nn.Module):
    rows: int
    width: int
    std: float

    def setup(self) -> None:
        dims = ((None, self.rows), ("table_width", self.width))
        self.table = param(self, "embedding", dims, nn.initializers.normal(self.std), inputs=1)

    def __call__(self, ids_BT: jax.Array, dtype: str = "float32") -> jax.Array:
        """In float32, but rounded to `dtype`, in which the table travels."""
        return _look_up(self.table, ids_BT, dtype)


def gathered(table_VD: jax.Array, dtype: Any) -> jax.Array:
    """With all the width that a device computes with. A tied table's two uses share one such copy."""
    narrow_VD = sharding.constrain(table_VD.astype(dtype), None, "table_width")  # cast before it is sent
    return sharding.constrain(narrow_VD, None, "lookup_width")


def scattered(parts_NVD: jax.Array, tokens: tuple[str, ...] | None, dtype: Any) -> jax.Array:
    """Sums a table's gradients from devices with other tokens, along those axes of the mesh.

    Left to itself, the compiler would hand every device the whole sum, and always in float32.
    """
    if not tokens:
        return sharding.constrain(parts_NVD[0], None, "table_width")
    (width,) = sharding.spec(("lookup_width",), parts_NVD.shape[2:])
    stored = sharding.joined(*sharding.spec(("table_width",), parts_NVD.shape[2:])) or ()
    sharers = tuple(axis for axis in stored if axis in tokens)

    def add(own_1VD: jax.Array) -> jax.Array:
        own_VD = own_1VD[0].astype(sharding.sum_dtype(dtype))
        own_VD = jax.lax.psum_scatter(own_VD, sharers, scatter_dimension=1, tiled=True)
        return jax.lax.psum(own_VD, tuple(axis for axis in tokens if axis not in sharers))

    split = PartitionSpec(None, sharding.joined(width, sharers))
    sum_VD = sharding.per_device(add, PartitionSpec(tokens, None, width), split)(parts_NVD)
    return sharding.constrain(sum_VD.astype(jnp.float32), None, "table_width")


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _look_up(table_VD: jax.Array, ids_BT: jax.Array, dtype: str) -> jax.Array:
    x_BTD = jnp.take(gathered(table_VD, dtype), ids_BT, axis=0, mode="clip")
    return sharding.constrain(x_BTD.astype(jnp.float32), "batch", "length", "lookup_width")


def _backward(dtype: str, inputs: tuple[jax.Array, jax.Array], d_BTD: jax.Array) -> tuple[jax.Array, None]:
    """Each device sums its own tokens in float32, as a frequent row has many."""
    table_VD, ids_BT = inputs
    ids_BT, d_BTD = (sharding.padded(x, 1, sharding.shard_count("length")) for x in (ids_BT, d_BTD))
    split = sharding.spec(("batch", "length", "lookup_width"), d_BTD.shape)
    tokens = sharding.joined(*split[:2])

    def add(ids_BT: jax.Array, d_BTD: jax.Array) -> jax.Array:
        return jnp.zeros((len(table_VD), d_BTD.shape[2])).at[ids_BT].add(d_BTD, mode="clip")[None]

    specs = (PartitionSpec(*split[:2]), split), PartitionSpec(tokens, None, split[2])
    return scattered(sharding.per_device(add, *specs)(ids_BT, d_BTD), tokens, dtype), None


_look_up.defvjp(lambda table, ids, dtype: (_look_up(table, ids, dtype), (table, ids)), _backward)
