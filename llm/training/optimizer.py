"""Newton-Schulz orthogonalisation for Muon. Each device takes whole matrices, of its share of the layers.

AdamW, LAMB, Adafactor and Muon. The learning rate comes from the host, so no state depends on a schedule.

The state is plain dicts, so that checkpoints do not depend on optax's classes. Norms and factors are taken
for each layer's matrix, whatever the shape in which it is stored.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from llm.config.training import OptimizerConfig
from llm.distributed import sharding
from llm.distributed.sharding import on_cpu
from llm.types import ParamInfo, Params

_QUINTIC = 3.4445, -4.7750, 2.0315  # five rounds of it take a singular value to between 0.7 and 1.2

_SMALLEST_FACTORED = 128


def orthogonalised(stacked: jax.Array, inputs: int, split: PartitionSpec, dtype: Any) -> jax.Array:
    """Each layer's matrix, whose rows are its first `inputs` axes. It travels and is iterated in `dtype`.

    An all-to-all swaps `split` for a split of the layers, which are padded with zeros.
    So with more devices than layers, no device holds or sends more than one matrix.
    """
    axes = [(axis, names) for axis, names in enumerate(split) if names]
    sizes = jax.sharding.get_abstract_mesh().shape
    devices = math.prod(sizes[name] for name in sharding.joined(*split) or ())

    def on_device(x: jax.Array) -> jax.Array:
        x = sharding.padded(x.astype(dtype), 0, devices)
        for axis, names in axes:
            x = jax.lax.all_to_all(x, names, 0, axis, tiled=True)
        x = _newton_schulz(x.reshape(len(x), math.prod(x.shape[1 : 1 + inputs]), -1)).reshape(x.shape)
        for axis, names in reversed(axes):
            x = jax.lax.all_to_all(x, names, axis, 0, tiled=True)
        return x[: len(stacked)].astype(stacked.dtype)

    return sharding.per_device(on_device, split, split)(stacked)


def _newton_schulz(x_LIO: jax.Array) -> jax.Array:
    """Only the matmuls' factors are rounded to the type of `x_LIO`."""
    if x_LIO.shape[1] > x_LIO.shape[2]:
        return _newton_schulz(x_LIO.mT).mT
    dtype, (a, b, c) = x_LIO.dtype, map(jnp.float32, _QUINTIC)

    def once(_: Any, x_LIO: jax.Array) -> jax.Array:
        gram_LII = x_LIO @ x_LIO.mT
        factor_LII = (b * gram_LII + c * (gram_LII @ gram_LII)).astype(dtype)
        return (a * x_LIO + factor_LII @ x_LIO).astype(dtype)

    norms_L11 = jnp.linalg.norm(x_LIO.astype(jnp.float32), axis=(1, 2), keepdims=True)
    return jax.lax.fori_loop(0, 5, once, (x_LIO / jnp.maximum(norms_L11, 1e-12)).astype(dtype))


def init(config: OptimizerConfig, param_infos: Params, params: Params) -> Params:
    if config.kind != "adafactor":
        state = optax.scale_by_adam().init(params)._asdict()
        if config.kind == "muon":
            state["nu"] = jax.tree.map(
                lambda role, nu: {} if _in_a_block(role) else nu, param_infos, state["nu"]
            )
        return state

    def squares(role: ParamInfo, weight: jax.Array) -> Any:
        zeros = jnp.zeros_like(weight)
        rows, columns = _axes(role, weight)
        lengths = (weight.size // zeros.sum(axes).size for axes in (rows, columns))
        if config.factored and role.inputs and min(lengths) >= _SMALLEST_FACTORED:
            return {"rows": zeros.sum(columns, keepdims=True), "columns": zeros.sum(rows, keepdims=True)}
        return zeros

    state = {"count": jnp.zeros((), jnp.int32), "nu": jax.tree.map(squares, param_infos, params)}
    return state | ({"mu": optax.tree.zeros_like(params)} if config.beta1 else {})


def update(
    config: OptimizerConfig,
    param_infos: Params,
    params: Params,
    state: Params,
    grads: Params,
    rate: jax.Array,
    like: Params | None = None,
) -> tuple[Params, Params, jax.Array]:
    """New weights, new state, and the gradient's norm before clipping.

    `like` has each weight's sharding, and the type in which the model reads it. Muon needs it on a mesh.
    """
    norm = optax.tree.norm(grads)
    if config.clip_norm is not None:
        grads = optax.tree.scale(config.clip_norm / jnp.maximum(norm, config.clip_norm), grads)
    growth = next((role.growth for role in jax.tree.leaves(param_infos) if role.growth != 1), 1)
    if config.kind != "adafactor":  # under muP gradients fall with the width, and must not sink below epsilon
        config = config.replace(epsilon=config.epsilon / growth)
    if config.kind == "adafactor":
        directions, state = _adafactor(config, param_infos, params, state, grads)
    elif config.kind == "muon":
        directions, state = _muon(config, param_infos, state, grads, like)
    else:
        directions, state = _adam(config, state, grads)
    decay = config.weight_decay * rate ** (config.weight_decay_power - 1)

    def apply(role: ParamInfo, weight: jax.Array, direction: jax.Array) -> jax.Array:
        shrinking = decay * weight if role.inputs else 0
        if role.inputs and config.kind == "lamb":  # You et al. 2020; as in ALBERT, not for biases and gains
            direction, shrinking = direction + shrinking, 0
            ours, step = _rms(role, weight), _rms(role, direction)
            direction *= jnp.where((ours > 0) & (step > 0), ours / step, 1)
        return weight - rate * (_mup_factor(config.kind, role) * direction + shrinking)

    return jax.tree.map(apply, param_infos, params, directions), state, norm


def _mup_factor(kind: str, role: ParamInfo) -> float:
    """A hidden matrix's steps must fall with its width. Relative and orthogonal ones fall with the root."""
    if kind == "adafactor" or (kind == "lamb" and role.inputs):
        return role.growth**-0.5
    return role.multiplier / (role.growth**0.5 if kind == "muon" and _in_a_block(role) else role.growth)


def _in_a_block(role: ParamInfo) -> bool:
    return role.stacked and role.inputs > 0


def _axes(role: ParamInfo, weight: jax.Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those that make up the rows of one layer's matrix, and its columns."""
    own = tuple(range(role.stacked, weight.ndim))
    return own[: role.inputs], own[role.inputs :]


def _rms(role: ParamInfo, x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(x).mean(tuple(range(role.stacked, x.ndim)), keepdims=True))


def _adam(config: OptimizerConfig, state: Params, grads: Any) -> tuple[Any, Params]:
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    directions, new = adam.update(grads, optax.ScaleByAdamState(**state))
    if not config.bias_correction:
        directions = jax.tree.map(lambda mu, nu: mu / (jnp.sqrt(nu) + config.epsilon), new.mu, new.nu)
    return directions, new._asdict()


def _muon(
    config: OptimizerConfig, param_infos: Params, state: Params, grads: Params, like: Params | None
) -> tuple[Params, Params]:
    """Jordan et al. 2024, with Nesterov's momentum, and the scale of Liu et al. 2025."""

    def one(
        role: ParamInfo, grad: jax.Array, mu: jax.Array, nu: Any, own: Any
    ) -> tuple[jax.Array, jax.Array, Any]:
        if not _in_a_block(role):
            direction, new = _adam(config, {"count": state["count"], "mu": mu, "nu": nu}, grad)
            return direction, new["mu"], new["nu"]
        mu = config.momentum * mu + grad
        split = own.sharding.spec if like else PartitionSpec()
        dtype = jnp.float32 if on_cpu() else own.dtype
        direction = orthogonalised(grad + config.momentum * mu, role.inputs, split, dtype)
        rows, columns = math.prod(mu.shape[1 : 1 + role.inputs]), math.prod(mu.shape[1 + role.inputs :])
        return 0.2 * max(rows, columns) ** 0.5 * direction, mu, nu

    results = jax.tree.map(one, param_infos, grads, state["mu"], state["nu"], like or grads)
    directions, mu, nu = (jax.tree.map(lambda _, x, n=n: x[n], param_infos, results) for n in range(3))
    return directions, {"count": state["count"] + 1, "mu": mu, "nu": nu}


def _adafactor(
    config: OptimizerConfig, param_infos: Params, params: Params, state: Params, grads: Params
) -> tuple[Params, Params]:
    """Shazeer and Stern 2018, algorithms 4 and 5, with their constants."""
    new = {"count": state["count"] + 1}
    fresh = new["count"].astype(jnp.float32) ** -0.8

    def squares(role: ParamInfo, grad: jax.Array, old: Any) -> Any:
        now: Any = jnp.square(grad) + 1e-30
        if isinstance(old, dict):
            rows, columns = _axes(role, grad)
            now = {"rows": now.mean(columns, keepdims=True), "columns": now.mean(rows, keepdims=True)}
        return optax.incremental_update(now, old, fresh)

    def direction(role: ParamInfo, weight: jax.Array, grad: jax.Array, nu: Any) -> jax.Array:
        if isinstance(nu, dict):
            relative = nu["rows"] / nu["rows"].mean(_axes(role, grad)[0], keepdims=True)
            step = grad * jax.lax.rsqrt(relative) * jax.lax.rsqrt(nu["columns"])
        else:
            step = grad * jax.lax.rsqrt(nu)
        return step * (jnp.maximum(1e-3, _rms(role, weight)) / jnp.maximum(1, _rms(role, step)))

    new["nu"] = jax.tree.map(squares, param_infos, grads, state["nu"])
    directions = jax.tree.map(direction, param_infos, params, grads, new["nu"])
    if config.beta1:
        directions = new["mu"] = optax.incremental_update(directions, state["mu"], 1 - config.beta1)
    return directions, new
