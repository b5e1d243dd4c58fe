"""The decoders: GPT-1, GPT-2, GPT-Neo, GPT-NeoX and Llama."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from llm.config.model import RotaryScaling
from llm.convert.architectures.base import (
    TOKEN_HEADS,
    Architecture,
    HeadLayout,
    Settings,
    UnsupportedConfig,
    WeightRule,
    attention_rules,
    prefixed,
)

_LAYERS = "decoder/layers/"
_GPT_SIZES = {
    "n_embd": ("width", 768),
    "n_layer": ("@.layers", 12),
    "n_head": ("@.heads", 12),
    "layer_norm_epsilon": ("@.norm_epsilon", 1e-5),
    "tie_word_embeddings": ("tie_embeddings", True),
}
_GPT_NORMS = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
_GPT_MLP = {"mlp/up": "mlp.c_fc", "mlp/down": "mlp.c_proj"}
_CONV1D = {"attention/qkv": "attn.c_attn", "attention/out": "attn.c_proj"} | _GPT_MLP
_GPT_LAYERS = prefixed(
    _LAYERS, "~h.*.", _GPT_NORMS | {k: WeightRule(v, transposed=False) for k, v in _CONV1D.items()}
)
_GPT2_ENDS = prefixed(
    "",
    "",
    {"embedding": "~wte", "decoder/positions": "~wpe", "decoder/norm": "~ln_f", "unembedding": "lm_head"},
)


class Decoder(Architecture):
    stacks = ("decoder",)
    prefix = "transformer."
    lm_suffix = "ForCausalLM"
    heads = TOKEN_HEADS | {"classify": HeadLayout("score", place="last", bias=False)}

    def write(self, ours: Settings) -> dict[str, Any]:
        """Their one key stands for all of attention's biases, so it is on if we have any."""
        biased = ours["decoder.attention_bias"] or ours["decoder.qkv_bias"]
        return super().write(ours | {"decoder.attention_bias": biased})


class GPT1(Decoder):
    model_type = "openai-gpt"
    class_prefix = "OpenAIGPT"
    lm_suffix = "LMHeadModel"
    settings = _GPT_SIZES | {
        "vocab_size": ("vocab_size", 40478),
        "n_positions": ("max_positions", 512),
        "afn": ("@.activation", "gelu"),
    }
    implied = {"@.norm_placement": "post"}
    ignored = ("n_ctx", "n_special", "predict_special_tokens", "is_decoder")
    dropout = (("resid_pdrop", "embd_pdrop"), ("attn_pdrop",), ())
    activations = {"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"}
    weights = _GPT_LAYERS | prefixed(
        "",
        "",
        {"embedding": "~tokens_embed", "decoder/positions": "~positions_embed", "unembedding": "lm_head"},
    )
    heads = {"classify": Decoder.heads["classify"]}


class GPT2(Decoder):
    model_type = "gpt2"
    class_prefix = "GPT2"
    lm_suffix = "LMHeadModel"
    settings = _GPT_SIZES | {
        "vocab_size": ("vocab_size", 50257),
        "n_positions": ("max_positions", 1024),
        "n_inner": ("@.mlp_width", None),
        "activation_function": ("@.activation", "gelu_new"),
        "scale_attn_weights": ("@.scale_scores", True),
    }
    # transformers 4's default attention scales, whatever the config says.
    portable = {"decoder.scale_scores": True}
    fixed = {"scale_attn_by_inverse_layer_idx": False}
    ignored = (*GPT1.ignored, "reorder_and_upcast_attn")
    dropout = GPT1.dropout
    weights = _GPT_LAYERS | _GPT2_ENDS


class GPTNeo(Decoder):
    model_type = "gpt_neo"
    class_prefix = "GPTNeo"
    settings = {
        "vocab_size": ("vocab_size", 50257),
        "max_position_embeddings": ("max_positions", 2048),
        "hidden_size": ("width", 2048),
        "num_layers": ("@.layers", 24),
        "num_heads": ("@.heads", 16),
        "intermediate_size": ("@.mlp_width", None),
        "activation_function": ("@.activation", "gelu_new"),
        "layer_norm_epsilon": ("@.norm_epsilon", 1e-5),
        "tie_word_embeddings": ("tie_embeddings", True),
    }
    implied = {"@.scale_scores": False, "@.qkv_bias": False}
    special = ("attention_types", "attention_layers", "window_size")
    ignored = ("is_decoder",)
    dropout = (("resid_dropout", "embed_dropout"), ("attention_dropout",), ())
    weights = _GPT2_ENDS | prefixed(
        _LAYERS,
        "~h.*.",
        {
            **attention_rules("attention", "attn.attention.", "q_proj", "k_proj", "v_proj", "out_proj"),
            **_GPT_NORMS,
            **_GPT_MLP,
        },
    )

    def read(self, theirs: Mapping[str, Any]) -> Settings:
        ours = super().read(theirs)
        runs = theirs.get("attention_types") or [[["global", "local"], 12]]
        expanded = (kind for pattern, times in runs if pattern for _ in range(times) for kind in pattern)
        kinds = theirs.get("attention_layers") or list(itertools.islice(expanded, 1 << 16))
        if len(kinds) != ours["decoder.layers"] or set(kinds) - {"global", "local"}:
            raise UnsupportedConfig("attention_types", runs, "'global' or 'local' for each layer")
        windows = [theirs.get("window_size", 256) if kind == "local" else None for kind in kinds]
        period = next(n for n in range(1, len(kinds) + 1) if windows == windows[:n] * (len(kinds) // n))
        return ours | {"decoder.windows": tuple(windows[:period])}

    def write(self, ours: Settings) -> dict[str, Any]:
        windows = ours["decoder.windows"]
        pattern = ["local" if window else "global" for window in windows]
        return super().write(ours) | {
            "attention_types": [[pattern, ours["decoder.layers"] // len(windows)]],
            "window_size": max(filter(None, windows), default=256),
        }


# RoPE settings. transformers 4 keeps them in keys of their own, and version 5 in `rope_parameters`.
_ROPE_KEYS = (
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "partial_rotary_factor",
    "original_max_position_embeddings",
)
_ROPE_TYPES = {"linear": "linear", "llama3": "ramp", "yarn": "yarn"}
_TRAINED_POSITIONS = "original_max_position_embeddings"
_ROPE_TURNS: dict[str, dict[str, tuple[str, int | None]]] = {
    "ramp": {"slow_turns": ("low_freq_factor", None), "fast_turns": ("high_freq_factor", None)},
    "yarn": {"slow_turns": ("beta_slow", 1), "fast_turns": ("beta_fast", 32)},
}


def _read_rope(theirs: Mapping[str, Any], base: tuple[str, float], fraction: tuple[str, float]) -> Settings:
    """`base` and `fraction` are the architecture's own older keys, with their defaults."""
    parameters = dict(theirs.get("rope_parameters") or {})
    for key, value in (theirs.get("rope_scaling") or {}).items():
        if parameters.setdefault(key, value) != value:
            raise UnsupportedConfig(
                f"rope_scaling.{key}", value, f"only what rope_parameters has, {parameters[key]!r}"
            )

    def agreed(key: str, older: str, default: Any) -> Any:
        """The two versions look in different places, so all of those must hold the same value."""
        value = parameters.pop(key, theirs.get(older, default))
        for other in (key, older):
            if theirs.get(other, value) != value:
                raise UnsupportedConfig(
                    other, theirs[other], f"only the {value!r} that transformers 5 would use"
                )
        return value

    ours = {
        "decoder.rotary_base": agreed("rope_theta", *base),
        "decoder.rotary_fraction": agreed("partial_rotary_factor", *fraction),
    }
    trained = agreed(_TRAINED_POSITIONS, _TRAINED_POSITIONS, theirs.get("max_position_embeddings", 2048))
    return ours | {"decoder.rotary_scaling": _read_rope_scaling(parameters, trained)}


def _read_rope_scaling(parameters: dict[str, Any], trained: int) -> RotaryScaling | None:
    name = parameters.pop("rope_type", parameters.pop("type", "default"))
    if name != "default" and name not in _ROPE_TYPES:
        raise UnsupportedConfig("the rotary scaling (rope_type)", name, ", ".join(_ROPE_TYPES))
    ours = {}
    kind = _ROPE_TYPES.get(name)
    if kind:
        ours = {"kind": kind, "factor": parameters.pop("factor", None)}
    if kind in _ROPE_TURNS:
        ours["trained_positions"] = trained
        ours |= {
            key: parameters.pop(their_key, None) or default
            for key, (their_key, default) in _ROPE_TURNS[kind].items()
        }
    if kind == "yarn":
        ours["gain"] = parameters.pop("attention_factor", None) or 1 + math.log(ours["factor"]) / 10
    for key, value in parameters.items():
        if value is not None and (key, value) != ("truncate", True):
            raise UnsupportedConfig(
                f"the rotary setting {key}", value, f"no such setting for the type '{name}'"
            )
    return RotaryScaling.model_validate(ours) if ours else None


def _write_rope(ours: Settings) -> dict[str, Any]:
    """In the older keys, which both versions read. transformers 4 would ignore `rope_parameters`."""
    scaling = ours["decoder.rotary_scaling"]
    theirs = None
    if scaling:
        theirs = {
            "rope_type": next(n for n, kind in _ROPE_TYPES.items() if kind == scaling.kind),
            "factor": scaling.factor,
        }
        if scaling.kind in _ROPE_TURNS:
            theirs[_TRAINED_POSITIONS] = scaling.trained_positions
            theirs |= {name: getattr(scaling, key) for key, (name, _) in _ROPE_TURNS[scaling.kind].items()}
        if scaling.kind == "yarn":
            theirs["attention_factor"] = scaling.gain
    return {"rope_theta": ours["decoder.rotary_base"], "rope_scaling": theirs}


class GPTNeoX(Decoder):
    model_type = "gpt_neox"
    class_prefix = "GPTNeoX"
    prefix = "gpt_neox."
    settings = {
        "vocab_size": ("vocab_size", 50432),
        "max_position_embeddings": ("max_positions", 2048),
        "hidden_size": ("width", 6144),
        "num_hidden_layers": ("@.layers", 44),
        "num_attention_heads": ("@.heads", 64),
        "intermediate_size": ("@.mlp_width", 24576),
        "hidden_act": ("@.activation", "gelu"),
        "layer_norm_eps": ("@.norm_epsilon", 1e-5),
        "attention_bias": ("@.attention_bias", True),
        "use_parallel_residual": ("@.separate_norms", True),
        "tie_word_embeddings": ("tie_embeddings", False),
    }
    implied = {"@.positions": "rotary"}
    special = (*_ROPE_KEYS, "rotary_emb_base", "rotary_pct")
    ignored = ("is_decoder",)
    dropout = (("hidden_dropout",), ("attention_dropout",), ())
    weights = prefixed(
        "",
        "",
        {
            "embedding": "~embed_in",
            "decoder/norm": "~final_layer_norm",
            "unembedding": WeightRule("embed_out", aliases=("lm_head",)),
        },
    ) | prefixed(
        _LAYERS,
        "~layers.*.",
        {
            "attention_norm": "input_layernorm",
            "attention/qkv": WeightRule("attention.query_key_value", fused=-2),
            "attention/out": "attention.dense",
            "mlp_norm": "post_attention_layernorm",
            "mlp/up": "mlp.dense_h_to_4h",
            "mlp/down": "mlp.dense_4h_to_h",
        },
    )

    def read(self, theirs: Mapping[str, Any]) -> Settings:
        ours = super().read(theirs) | _read_rope(theirs, ("rotary_emb_base", 10000), ("rotary_pct", 0.25))
        return ours | {"decoder.block": "parallel" if ours["decoder.separate_norms"] else "serial"}

    def write(self, ours: Settings) -> dict[str, Any]:
        theirs = _write_rope(ours)
        own_keys = {
            "rotary_emb_base": theirs.pop("rope_theta"),
            "rotary_pct": ours["decoder.rotary_fraction"],
        }
        return super().write(ours) | theirs | own_keys


class Llama(Decoder):
    model_type = "llama"
    class_prefix = "Llama"
    prefix = "model."
    settings = {
        "vocab_size": ("vocab_size", 32000),
        "max_position_embeddings": ("max_positions", 2048),
        "hidden_size": ("width", 4096),
        "num_hidden_layers": ("@.layers", 32),
        "num_attention_heads": ("@.heads", 32),
        "num_key_value_heads": ("@.kv_heads", None),
        "head_dim": ("@.head_width", None),
        "intermediate_size": ("@.mlp_width", 11008),
        "hidden_act": ("@.activation", "silu"),
        "rms_norm_eps": ("@.norm_epsilon", 1e-6),
        "attention_bias": ("@.attention_bias", False),
        "mlp_bias": ("@.bias", False),
        "tie_word_embeddings": ("tie_embeddings", False),
    }
    implied = {"@.positions": "rotary", "@.norm": "rms", "@.gated": True}
    special = _ROPE_KEYS
    ignored = ("pretraining_tp", "is_llama_config", "is_decoder")
    dropout = ((), ("attention_dropout",), ())
    weights = prefixed(
        "", "", {"embedding": "~embed_tokens", "decoder/norm": "~norm", "unembedding": "lm_head"}
    ) | prefixed(
        _LAYERS,
        "~layers.*.",
        {
            **attention_rules("attention", "self_attn.", "q_proj", "k_proj", "v_proj", "o_proj"),
            **{f"mlp/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
            "attention_norm": "input_layernorm",
            "mlp_norm": "post_attention_layernorm",
        },
    )
    heads = Decoder.heads | {
        "tag": HeadLayout("score"),
        "span": HeadLayout("qa_outputs", prefix="transformer."),
    }

    def read(self, theirs: Mapping[str, Any]) -> Settings:
        ours = super().read(theirs) | _read_rope(theirs, ("rope_theta", 10000), ("partial_rotary_factor", 1))
        fraction = ours["decoder.rotary_fraction"]
        if fraction != 1:
            raise UnsupportedConfig("partial_rotary_factor", fraction, "only 1, as transformers' Llama does")
        return ours

    def write(self, ours: Settings) -> dict[str, Any]:
        return super().write(ours) | _write_rope(ours)
