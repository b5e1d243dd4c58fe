"""AdamW, LAMB, Adafactor and Muon. The learning rate comes from the host, so no state depends on a schedule.

The state is plain dicts, so that checkpoints do not depend on optax's classes. Norms and factors are taken
for each matrix, whatever its stored shape: a parameter's `ParamInfo` says where its matrices are.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from llm.config.training import OptimizerConfig
from llm.distributed import sharding
from llm.types import ParamInfo, Params

_SMALLEST_FACTORED = 128  # Adafactor factors a matrix with at least so many rows and columns
_QUINTIC = 3.4445, -4.7750, 2.0315  # five Newton-Schulz steps take a singular value to between 0.7 and 1.2


def init(config: OptimizerConfig, infos: Params, params: Params) -> Params:
    """The optimizer's state: `count`, the second moments `nu`, and if it has momentum, `mu`."""
    if config.kind == "adafactor":
        return _init_adafactor(config, infos, params)
    state = optax.scale_by_adam().init(params)._asdict()
    if config.kind == "muon":
        state["nu"] = jax.tree.map(lambda info, nu: {} if _takes_muon(info) else nu, infos, state["nu"])
    return state


def update(
    config: OptimizerConfig,
    infos: Params,
    params: Params,
    state: Params,
    grads: Params,
    rate: jax.Array,
    like: Params | None = None,
) -> tuple[Params, Params, jax.Array]:
    """New parameters, new state, and the gradient's norm before clipping.

    `like` has each parameter's sharding, and the type in which the model reads it. Muon needs it on a mesh.
    """
    raw_grads = grads
    grads = jax.tree.map(lambda info, grad: jnp.zeros_like(grad) if info.update else grad, infos, grads)
    norm = optax.tree.norm(grads)
    if config.clip_norm is not None:
        grads = optax.tree.scale(config.clip_norm / jnp.maximum(norm, config.clip_norm), grads)

    if config.kind == "adafactor":
        directions, state = _adafactor(config, infos, params, state, grads)
    else:
        # Under muP gradients fall with the width, and must not sink below epsilon.
        growth = next((info.growth for info in jax.tree.leaves(infos) if info.growth != 1), 1)
        config = config.replace(epsilon=config.epsilon / growth)
        if config.kind == "muon":
            directions, state = _muon(config, infos, state, grads, like)
        else:
            directions, state = _adam(config, state, grads)
    decay_rate = config.weight_decay * rate ** (config.weight_decay_power - 1)

    def apply(info: ParamInfo, param: jax.Array, direction: jax.Array, raw_grad: jax.Array) -> jax.Array:
        if info.update:
            return info.update(param, raw_grad)
        decay = decay_rate * param if info.inputs else 0
        if config.kind == "lamb" and info.inputs:  # as in ALBERT, not for biases and norms' scales
            direction = _with_trust_ratio(info, param, direction + decay)
            decay = 0
        return param - rate * (_mup_factor(config.kind, info) * direction + decay)

    return jax.tree.map(apply, infos, params, directions, raw_grads), state, norm


def _mup_factor(kind: str, info: ParamInfo) -> float:
    """A hidden matrix's steps must fall with its width. Relative and orthogonal ones fall with the root."""
    if kind == "adafactor" or (kind == "lamb" and info.inputs):
        return info.growth**-0.5
    if kind == "muon" and _takes_muon(info):
        return info.multiplier / info.growth**0.5
    return info.multiplier / info.growth


def _matrix_axes(info: ParamInfo, x: jax.Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes that make up the rows of one matrix, and its columns."""
    axes = tuple(range(info.batch_dims, x.ndim))
    return axes[: info.inputs], axes[info.inputs :]


def _matrix_shape(info: ParamInfo, x: jax.Array) -> tuple[int, int]:
    rows, columns = _matrix_axes(info, x)
    return math.prod(x.shape[axis] for axis in rows), math.prod(x.shape[axis] for axis in columns)


def _rms(info: ParamInfo, x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(x).mean(tuple(range(info.batch_dims, x.ndim)), keepdims=True))


# Adam and LAMB


def _adam(config: OptimizerConfig, state: Params, grads: Any) -> tuple[Any, Params]:
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    directions, new = adam.update(grads, optax.ScaleByAdamState(**state))
    if not config.bias_correction:
        directions = jax.tree.map(lambda mu, nu: mu / (jnp.sqrt(nu) + config.epsilon), new.mu, new.nu)
    return directions, new._asdict()


def _with_trust_ratio(info: ParamInfo, param: jax.Array, direction: jax.Array) -> jax.Array:
    """LAMB (You et al. 2020): each matrix's direction gets the size of that matrix."""
    param_rms, direction_rms = _rms(info, param), _rms(info, direction)
    return direction * jnp.where((param_rms > 0) & (direction_rms > 0), param_rms / direction_rms, 1)


# Adafactor


def _init_adafactor(config: OptimizerConfig, infos: Params, params: Params) -> Params:
    def second_moment(info: ParamInfo, param: jax.Array) -> Any:
        zeros = jnp.zeros_like(param)
        if config.factored and info.inputs and min(_matrix_shape(info, param)) >= _SMALLEST_FACTORED:
            rows, columns = _matrix_axes(info, param)
            return {"rows": zeros.sum(columns, keepdims=True), "columns": zeros.sum(rows, keepdims=True)}
        return zeros

    state = {"count": jnp.zeros((), jnp.int32), "nu": jax.tree.map(second_moment, infos, params)}
    if config.beta1:
        state["mu"] = optax.tree.zeros_like(params)
    return state


def _adafactor(
    config: OptimizerConfig, infos: Params, params: Params, state: Params, grads: Params
) -> tuple[Params, Params]:
    """Shazeer and Stern 2018, algorithms 4 and 5, with their constants."""
    new = {"count": state["count"] + 1}
    one_minus_beta2 = new["count"].astype(jnp.float32) ** -0.8

    def second_moment(info: ParamInfo, grad: jax.Array, old: Any) -> Any:
        now: Any = jnp.square(grad) + 1e-30
        if isinstance(old, dict):
            rows, columns = _matrix_axes(info, grad)
            now = {"rows": now.mean(columns, keepdims=True), "columns": now.mean(rows, keepdims=True)}
        return optax.incremental_update(now, old, one_minus_beta2)

    def direction(info: ParamInfo, param: jax.Array, grad: jax.Array, nu: Any) -> jax.Array:
        if isinstance(nu, dict):
            rows, _ = _matrix_axes(info, grad)
            relative = nu["rows"] / nu["rows"].mean(rows, keepdims=True)
            step = grad * jax.lax.rsqrt(relative) * jax.lax.rsqrt(nu["columns"])
        else:
            step = grad * jax.lax.rsqrt(nu)
        return step * (jnp.maximum(1e-3, _rms(info, param)) / jnp.maximum(1, _rms(info, step)))

    new["nu"] = jax.tree.map(second_moment, infos, grads, state["nu"])
    directions = jax.tree.map(direction, infos, params, grads, new["nu"])
    if config.beta1:
        directions = new["mu"] = optax.incremental_update(directions, state["mu"], 1 - config.beta1)
    return directions, new


# Muon


def _takes_muon(info: ParamInfo) -> bool:
    """The blocks' matrices do. The rest take AdamW."""
    return info.stacked and info.inputs > 0


def _muon(
    config: OptimizerConfig, infos: Params, state: Params, grads: Params, like: Params | None
) -> tuple[Params, Params]:
    """Jordan et al. 2024, with Nesterov's momentum, and the scale of Liu et al. 2025."""

    def update_one(info: ParamInfo, grad: jax.Array, mu: jax.Array, nu: Any, own: Any) -> tuple[Any, ...]:
        if not _takes_muon(info):
            direction, new = _adam(config, {"count": state["count"], "mu": mu, "nu": nu}, grad)
            return direction, new["mu"], new["nu"]
        mu = config.momentum * mu + grad
        spec = own.sharding.spec if like else PartitionSpec()
        dtype = jnp.float32 if sharding.on_cpu() else own.dtype
        direction = _orthogonalise(info, grad + config.momentum * mu, spec, dtype)
        return 0.2 * max(_matrix_shape(info, mu)) ** 0.5 * direction, mu, nu

    results = jax.tree.map(update_one, infos, grads, state["mu"], state["nu"], like or grads)
    tree: Any = jax.tree.structure(infos)
    directions, mu, nu = map(tree.unflatten, zip(*tree.flatten_up_to(results), strict=True))
    return directions, {"count": state["count"] + 1, "mu": mu, "nu": nu}


def _orthogonalise(info: ParamInfo, stacked: jax.Array, spec: PartitionSpec, dtype: Any) -> jax.Array:
    """Orthogonalises each matrix. They travel and are iterated in `dtype`.

    Each device takes whole matrices: an all-to-all swaps their sharding for a sharding of the layers, which
    are padded with zeros. So with more devices than layers, no device holds or sends more than one layer.
    """
    sharded = [(axis, names) for axis, names in enumerate(spec) if names and axis >= info.batch_dims]
    sizes = jax.sharding.get_abstract_mesh().shape
    devices = math.prod(sizes[name] for name in sharding.joined(*spec[info.batch_dims :]) or ())

    def on_device(x: jax.Array) -> jax.Array:
        x = sharding.padded(x.astype(dtype), 0, devices)
        for axis, names in sharded:
            x = jax.lax.all_to_all(x, names, 0, axis, tiled=True)
        x = _newton_schulz(x.reshape(-1, *_matrix_shape(info, x))).reshape(x.shape)
        for axis, names in reversed(sharded):
            x = jax.lax.all_to_all(x, names, axis, 0, tiled=True)
        return x[: len(stacked)].astype(stacked.dtype)

    return sharding.per_device(on_device, spec, spec)(stacked)


def _newton_schulz(x_LIO: jax.Array) -> jax.Array:
    """Only the matmuls' factors are rounded to the type of `x_LIO`."""
    if x_LIO.shape[1] > x_LIO.shape[2]:
        return _newton_schulz(x_LIO.mT).mT
    dtype = x_LIO.dtype
    a, b, c = map(jnp.float32, _QUINTIC)

    def iterate(_: Any, x_LIO: jax.Array) -> jax.Array:
        gram_LII = x_LIO @ x_LIO.mT
        factor_LII = (b * gram_LII + c * (gram_LII @ gram_LII)).astype(dtype)
        return (a * x_LIO + factor_LII @ x_LIO).astype(dtype)

    norms_L11 = jnp.linalg.norm(x_LIO.astype(jnp.float32), axis=(1, 2), keepdims=True)
    return jax.lax.fori_loop(0, 5, iterate, (x_LIO / jnp.maximum(norms_L11, 1e-12)).astype(dtype))
