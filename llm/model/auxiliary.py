"""Auxiliary losses and statistics of layers, such as a router's load-balancing loss and its experts' loads.

A module inside a block calls `add_loss` or `add_statistic`. The values leave the block as outputs, so they
pass through scan and remat, and the stack hands them to the training step's `collect`. They never pass
through the objective, which therefore cannot drop them.

Each value is for one sequence. The step averages over the batch's samples, so neither the mesh nor gradient
accumulation changes the result.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.core import tracers

from llm.errors import UserError
from llm.types import Params

COLLECTION = "auxiliary"  # of Flax variables


def add_loss(module: nn.Module, name: str, loss_B: jax.Array) -> None:
    """Adds to the training loss, and never to the validation loss. Multiply it by its coefficient first."""
    module.put_variable(COLLECTION, name, {"loss": loss_B.astype(jnp.float32)})


def add_statistic(module: nn.Module, name: str, values: jax.Array) -> None:
    """Logs a number for each sequence, (B,), or a vector such as the experts' loads, (B, E)."""
    module.put_variable(COLLECTION, name, {"statistic": jax.lax.stop_gradient(values).astype(jnp.float32)})


@dataclasses.dataclass
class Collected:
    """By the names under which they are logged. Each array's first axis is the stack's sequences."""

    losses: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    """Summed over the layers, as in `aux/decoder/mlp/balance`."""
    statistics: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    """For each layer, as in `aux/decoder/3/mlp/load`."""
    stacks: list[str] = dataclasses.field(default_factory=list)
    trace: Any = dataclasses.field(default_factory=tracers.current_trace)


_collected: contextvars.ContextVar[Collected | None] = contextvars.ContextVar("collected", default=None)


@contextlib.contextmanager
def collect() -> Iterator[Collected]:
    """Gathers from every stack that runs inside. Without it, as in inference, the compiler drops them."""
    collected = Collected()
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def emit(stack: str, layers: Sequence[Params]) -> None:
    """Hands each layer's `COLLECTION` to `collect`. A stack's name is numbered from its second run on."""
    collected = _collected.get()
    if collected is None or not jax.tree.leaves(layers):
        return
    if tracers.current_trace() != collected.trace:
        raise UserError(
            "This model has auxiliary losses or statistics, which cannot leave a JAX transformation. In the "
            "objective's loss, call the model outside any jax.jit, jax.vmap, jax.checkpoint or loop."
        )
    collected.stacks.append(stack)
    runs = collected.stacks.count(stack)
    prefix = f"aux/{stack}" if runs == 1 else f"aux/{stack}_{runs}"
    for index, variables in enumerate(layers):
        for (*path, kind), values in traverse_util.flatten_dict(variables).items():
            if kind == "loss":
                name = "/".join((prefix, *path))
                collected.losses[name] = collected.losses.get(name, 0) + values
            else:
                collected.statistics["/".join((prefix, str(index), *path))] = values
