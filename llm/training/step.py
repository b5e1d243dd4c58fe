"""What a checkpoint holds. It is made, updated and restored in shards, never whole on one device.

The functions that run on the devices: one optimizer step, and one evaluation pass.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from llm.config.training import OptimizerConfig
from llm.distributed import sharding
from llm.training import optimizer, zero
from llm.types import Array, Batch, Losses, Mean, ParamInfo, Params, Trainable

_INIT, _DROPOUT = range(2)

_Sums = tuple[tuple[Array, dict[str, Mean]], Params]  # the loss and the reports, and the gradients


class TrainState(NamedTuple):
    """The step is the checkpoint's name, and random keys derive from the seed and the step."""

    params: Params
    optimizer: Params


def trained(objective: Trainable, params: Params) -> Params:
    """Those of the weights that are not frozen."""
    return {name: params[name] for name in objective.param_infos()}


def abstract_state(objective: Trainable, config: OptimizerConfig, mesh: Mesh) -> TrainState:
    """Shapes and shardings. A statistic with a weight's shape is split as the weight is."""
    everything = zero.stored(objective, mesh)
    params = trained(objective, everything)

    def replicated(part: Any) -> Any:
        whole = NamedSharding(mesh, PartitionSpec())
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), part)

    def describe(part: Any) -> Any:
        if not isinstance(part, dict):
            return replicated(part)
        return jax.tree.map(lambda weight, x: replicated(x) if isinstance(x, dict) else weight, params, part)

    statistics = jax.eval_shape(functools.partial(optimizer.init, config, objective.param_infos()), params)
    return TrainState(everything, {name: describe(part) for name, part in statistics.items()})


def shardings(abstract: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)


def fresh_state(objective: Trainable, config: OptimizerConfig, abstract: TrainState, seed: int) -> TrainState:
    def init(seed: jax.Array) -> TrainState:
        params = objective.init(jax.random.fold_in(jax.random.key(seed), _INIT))
        return TrainState(params, optimizer.init(config, objective.param_infos(), trained(objective, params)))

    # It runs once, and fully optimising its random number generators takes a CPU several seconds.
    level = 0 if jax.config.values.get("jax_disable_most_optimizations") else 1
    options = {"xla_backend_optimization_level": level} if jax.default_backend() == "cpu" else None
    return jax.jit(init, out_shardings=shardings(abstract), compiler_options=options)(np.uint32(seed))


def step_key(seed: jax.Array, step: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _DROPOUT), step)


class StepInput(NamedTuple):
    """Everything that differs between steps is an array, so a run compiles once."""

    batch: Batch
    """Each array is (M, B, ...), for the largest batch. Unused microbatches are zeros."""
    microbatches: Array | None
    """How many of them are used. None: all, a count that is static, so a GPU's host need not wait for it."""
    learning_rate: Array
    step: Array
    seed: Array


def train_step(
    objective: Trainable, config: OptimizerConfig, state: TrainState, inputs: StepInput
) -> tuple[TrainState, dict[str, jax.Array]]:
    # Dividing each microbatch's sums by the whole batch's weight makes their gradients add up to the
    # batch's. A mean of means would not.
    denominators = {name: _nonzero(weights.sum()) for name, weights in inputs.batch.weights.items()}
    before = state._replace(params=trained(objective, state.params))
    weights = state.params | zero.gathered(objective, before.params)
    with objective.precision():
        if sharding.shard_count("replicas") > 1 and objective.separable:
            (total, reports), grads = _summed_once(objective, weights, inputs, denominators)
        else:
            (total, reports), grads = _accumulated(objective, weights, inputs, denominators)
        params, statistics, norm = optimizer.update(
            config, objective.param_infos(), *before, grads, inputs.learning_rate, zero.described(objective)
        )
    finite = jnp.isfinite(total) & jnp.isfinite(norm)
    kept = jax.tree.map(lambda new, old: jnp.where(finite, new, old), TrainState(params, statistics), before)
    means = {name: mean.total / _nonzero(mean.weight) for name, mean in reports.items()}
    return kept._replace(params=state.params | kept.params), {"loss": total, "grad_norm": norm, **means}


def _summed_once(objective: Trainable, weights: Params, inputs: StepInput, denominators: Params) -> _Sums:
    """Each replica accumulates its own rows, and they talk only after the last microbatch."""

    def replica(weights: Params, inputs: StepInput, denominators: Params) -> _Sums:
        weights = weights | zero.as_in_a_replica(objective, trained(objective, weights))
        return _accumulated(objective, weights, inputs, denominators)

    whole = PartitionSpec()
    rows = jax.tree.map(lambda _: PartitionSpec(None, "data"), inputs.batch)
    specs = whole, StepInput(rows, whole, whole, whole, whole), whole
    losses, grads = sharding.per_replica(replica, specs)(weights, inputs, denominators)
    return jax.tree.map(lambda x: x.sum(0), losses), zero.summed(objective, grads)


def _accumulated(objective: Trainable, weights: Params, inputs: StepInput, denominators: Params) -> _Sums:
    """Gradient accumulation, in float32."""
    key = step_key(inputs.seed, inputs.step)

    def loss(params: Params, frozen: Params, index: Array) -> tuple[Array, dict[str, Mean]]:
        microbatch = jax.tree.map(lambda x: x[index], inputs.batch)
        terms, reports = objective.loss(frozen | params, microbatch, jax.random.fold_in(key, index))
        return sum(term.total / denominators[name] for name, term in terms.items()), reports

    @jax.jit
    def gradient(weights: Params, index: Array) -> _Sums:
        params = jax.tree.map(_for_its_gradient, objective.param_infos(), trained(objective, weights))
        losses, grads = jax.value_and_grad(loss, has_aux=True)(params, weights, index)
        return losses, zero.as_stored(objective, optax.tree.cast(grads, jnp.float32))

    def add(index: Array, sums: _Sums) -> _Sums:
        losses, grads = sums
        current = weights
        if sharding.is_split():
            # Or XLA starts the first collectives a turn early, compiles the body twice and forgets the count.
            current, grads = jax.lax.optimization_barrier((weights, grads))
        return jax.tree.map(jnp.add, (losses, grads), gradient(current, index))

    if len(inputs.batch.targets) == 1:
        return gradient(weights, 0)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradient, weights, jnp.int32(0)))
    count = len(inputs.batch.targets) if inputs.microbatches is None else inputs.microbatches
    return jax.lax.fori_loop(0, count, add, zeros)


def _for_its_gradient(role: ParamInfo, weight: jax.Array) -> jax.Array:
    """A gradient has its weight's type. That of a table or of a shared layer is a sum of several uses."""
    is_used_once = role.stacked and len(weight) > 1
    return weight.astype(sharding.sum_dtype(weight.dtype) if is_used_once else jnp.float32)


def eval_step(objective: Trainable, params: Params, batch: Batch) -> Losses:
    """`batch` is one microbatch, shaped (1, B, ...)."""
    copy = zero.gathered(objective, trained(objective, params))
    params = params | optax.tree.cast(copy, jnp.float32)
    with objective.precision():
        return objective.loss(params, jax.tree.map(lambda x: x[0], batch), None)


def _nonzero(weight: jax.Array) -> jax.Array:
    return jnp.where(weight > 0, weight, 1)
