"""What a model computes, as flat settings that can be compared whichever way they were spelled.

Other weights for the same function, for an architecture whose settings differ from the model's.

Each takes the model, a setting's key, and the value that it must have.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import traverse_util

from llm.config.model import ModelConfig, StackConfig
from llm.convert.architectures.base import FUSED, Flat
from llm.convert.stored import OUTPUT_LAYER, TABLE, StoredModel, Weight, weight_shapes

OUTPUT_KEYS = (
    "tie_embeddings",
    "output_transform",
    "output_activation",
    "output_bias",
    "scale_logits",
    "logit_scale",
)
_STACKS = ("encoder", "decoder")
_ONLY_WITH = {
    "learned": ("position_offset",),
    "rotary": ("rotary_base", "rotary_fraction", "rotary_scaling"),
    "bucketed": ("buckets", "bucket_distance"),
}

_OUTPUT_TABLE = "backbone/unembedding/embedding"
_SHIFT = 0.25  # any value but 0 gives the same function; a small one costs a narrow type the least precision


Rewrite = Callable[[StoredModel, str, Any], StoredModel]


def sections(settings: Flat) -> dict[str, Any]:
    """Nested, as `ModelConfig` takes them."""
    return traverse_util.unflatten_dict(settings, sep=".")


def unchecked(settings: Flat) -> ModelConfig:
    """Only for comparing: the settings need not be consistent."""
    nested = sections(settings)
    stacks: Any = {name: StackConfig.model_construct(**nested[name]) for name in _STACKS if name in nested}
    return ModelConfig.model_construct(**nested | stacks)


def computation(model: ModelConfig) -> Flat:
    """Every setting but the initialisation, with none left unset."""
    settings = {key: value for key, value in model if key not in ("init", "init_std", "mup", *_STACKS)}
    settings |= {
        "logit_scale": model.logit_factor,
        "embedding_width": model.table_width,
        "always_project": model.always_project and model.table_width == model.width,
        "output_activation": model.output_activation or (model.last.activation if model.stacks else None),
    }
    for name, stack in model.stacks.items():
        own = dict(stack) | {"mlp_width": model.mlp_width(stack)}
        _, own["kv_heads"], own["head_width"] = model.heads(stack)
        own["qkv_bias"], own["attention_bias"] = stack.attention_biases
        settings |= {f"{name}.{key}": value for key, value in own.items()}
    return settings


def differences(
    one: ModelConfig, other: ModelConfig, output_layer: bool = True
) -> dict[str, tuple[Any, Any]]:
    """Both values of each setting that makes the two compute differently, in the stacks that both have."""
    ours, theirs = computation(one), computation(other)
    idle = set() if output_layer else set(OUTPUT_KEYS)
    if not (one.output_transform and other.output_transform):
        idle.add("output_activation")
    if not all(any(stack.positions == "learned" for stack in each.stacks.values()) for each in (one, other)):
        idle.add("max_positions")
    for name in _STACKS:
        for kind, keys in _ONLY_WITH.items():
            if not ours.get(f"{name}.positions") == theirs.get(f"{name}.positions") == kind:
                idle |= {f"{name}.{key}" for key in keys}
    shared = [key for key in ours if key in theirs and key not in idle]
    return {key: (ours[key], theirs[key]) for key in shared if ours[key] != theirs[key]}


def spelled(value: Any) -> str:
    """As in a recipe."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(spelled, value))}]"
    return "null" if value is None else str(value).lower()


def _with(model: StoredModel, key: str, value: Any, weights: dict[str, Weight]) -> StoredModel:
    kept = model.config.model_dump(include={"init", "init_std"})
    config = ModelConfig(**sections(computation(model.config) | {key: value}), **kept)
    return model.changed(weights, model=config)


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(np.promote_types(x.dtype, np.float32), copy=False)


def _neutral(model: StoredModel, key: str, value: Any) -> StoredModel:
    """Adds biases and types that are 0, or a projection that changes nothing."""
    has_output, dtype = model.has_output_layer, model.weights[TABLE].dtype
    model = _with(model, key, value, dict(model.weights))

    def parts(shape: tuple[int, ...], layers: int | None, matrix: bool) -> Any:
        return iter([np.eye(shape[0], dtype=dtype) if matrix else np.zeros(shape, dtype)] * (layers or 1))

    for name, (part, layers, _) in weight_shapes(model.config).items():
        if name.startswith("backbone/") and (has_output or not name.startswith(OUTPUT_LAYER)):
            made = functools.partial(parts, part, layers, name.endswith("/kernel"))
            model.weights.setdefault(name, Weight(part, dtype, made, layers))
    return model


def _scale_queries(model: StoredModel, key: str, value: Any) -> StoredModel:
    stack = key.partition(".")[0]
    scale = model.config.heads(model.config.stacks[stack])[2] ** (0.5 if value else -0.5)
    scaled = {
        name: weight.map(lambda x: _wide(x) * scale)
        for name, weight in model.weights.items()
        if name.startswith(f"backbone/{stack}/layers/") and "attention/query/" in name
    }
    return _with(model, key, value, model.weights | scaled)


def _absorb_biases(model: StoredModel, key: str, value: Any) -> StoredModel:
    """Moves the biases of queries, keys and values into their matrices, through the layer norm before them.

    A normalised vector sums to 0. So if the norm only adds a constant c to it, the D features sum to c · D,
    and adding b / (c · D) to each row of a matrix whose rows sum to 0 adds b to its output.
    """
    layers, weights = f"backbone/{key.partition('.')[0]}/layers/attention", dict(model.weights)
    gain, shift = weights[f"{layers}_norm/scale"], weights[f"{layers}_norm/bias"]

    def absorb(
        kernel_DHK: np.ndarray, bias_HK: np.ndarray, gain_D: np.ndarray, shift_D: np.ndarray
    ) -> np.ndarray:
        kernel_DHK = _wide(kernel_DHK)
        bias_HK = bias_HK + np.tensordot(_wide(shift_D), kernel_DHK, 1)
        kernel_DHK = kernel_DHK * gain_D[:, None, None]
        kernel_DHK += bias_HK / (_SHIFT * len(gain_D)) - kernel_DHK.mean(0, dtype=np.float64)
        return kernel_DHK

    for name in (f"{layers}/{projection}" for projection in FUSED):
        weights[f"{name}/kernel"] = weights[f"{name}/kernel"].map(
            absorb, weights.pop(f"{name}/bias"), gain, shift
        )
    weights[f"{layers}_norm/scale"] = gain.map(np.ones_like)
    weights[f"{layers}_norm/bias"] = shift.map(lambda x: np.full_like(x, _SHIFT))
    return _with(model, key, value, weights)


def move_positions(model: StoredModel, key: str, offset: int) -> StoredModel:
    stack = key.partition(".")[0]
    name, unused = f"backbone/{stack}/positions/embedding", model.config.stacks[stack].position_offset
    rows, width = model.weights[name].part
    moved = model.weights[name].map(
        lambda x: np.pad(x[unused:], ((offset, 0), (0, 0))), part=(rows - unused + offset, width)
    )
    return _with(model, key, offset, model.weights | {name: moved})


def _untie(model: StoredModel, key: str, value: Any) -> StoredModel:
    return _with(model, key, value, model.weights | {_OUTPUT_TABLE: model.weights[TABLE]})


def _scale_output(model: StoredModel, key: str, value: Any) -> StoredModel:
    scaled = model.weights[_OUTPUT_TABLE].map(lambda x: _wide(x) * x.shape[1] ** -0.5)
    return _with(model, key, value, model.weights | {_OUTPUT_TABLE: scaled})


def _scale_last_norm(model: StoredModel, key: str, value: Any) -> StoredModel:
    """The one that makes the output layer's input."""
    config, factor = model.config, model.config.logit_factor / value
    stack, earlier = f"backbone/{list(config.stacks)[-1]}", 0
    if config.output_transform:
        norm = "backbone/output/norm/"
    elif config.last.norm_placement == "pre":
        norm = f"{stack}/norm/"
    else:
        norm, earlier = f"{stack}/layers/mlp_norm/", config.last.layers - 1
    factors = Weight((), np.dtype(np.float32), lambda: iter(np.array([1] * earlier + [factor], np.float32)))
    scaled = {name: x.map(np.multiply, factors) for name, x in model.weights.items() if name.startswith(norm)}
    return _with(model, key, value, model.weights | scaled)


# In the order in which they must be applied.
_ORDER = (_neutral, _scale_queries, _absorb_biases, move_positions, _untie, _scale_output, _scale_last_norm)


def find_rewrites(key: str, ours: Any, theirs: Any, target: ModelConfig) -> Rewrite | None:
    """What would take a setting from our value to theirs."""
    match key.rpartition(".")[2], ours, theirs:
        case "bias" | "attention_bias" | "qkv_bias" | "output_bias" | "always_project" | "token_types", 0, 1:
            return _neutral
        case "scale_scores", _, _ if target.last.positions != "relative":
            return _scale_queries
        case "qkv_bias", True, False if target.family == "decoder" and target.last.bias:
            before = (target.last.norm, target.last.norm_placement, target.last.block)
            return _absorb_biases if before == ("layer", "pre", "serial") else None
        case "position_offset", _, _:
            return move_positions
        case "tie_embeddings", True, False:
            return _untie
        case "scale_logits", True, False if not target.tie_embeddings:
            return _scale_output
        case "logit_scale", _, _ if target.output_transform or not target.last.shared_layers:
            return _scale_last_norm
    return None


def apply_rewrites(model: StoredModel, changes: dict[str, tuple[Rewrite, Any]]) -> StoredModel:
    for key, (rewrite, value) in sorted(changes.items(), key=lambda change: _ORDER.index(change[1][0])):
        model = rewrite(model, key, value)
    return model
