"""GPT-1, GPT-2, GPT-Neo, GPT-NeoX and Llama."""

# ruff: noqa: RUF012
import itertools
from collections.abc import Mapping
from typing import Any

from llm.convert.architectures.base import (
    KEYS,
    TOKEN_HEADS,
    Architecture,
    Flat,
    Head,
    Unsupported,
    WeightRule,
    attention,
    read_rope,
    table,
    write_rope,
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
_GPT_LAYERS = table(
    _LAYERS, "~h.*.", _GPT_NORMS | {k: WeightRule(v, transposed=False) for k, v in _CONV1D.items()}
)
_GPT2_ENDS = table(
    "",
    "",
    {"embedding": "~wte", "decoder/positions": "~wpe", "decoder/norm": "~ln_f", "unembedding": "lm_head"},
)


class Decoder(Architecture):
    stacks = ("decoder",)
    prefix = "transformer."
    language_model = "ForCausalLM"
    heads = TOKEN_HEADS | {"classify": Head("score", place="last", bias=False)}

    def write(self, ours: Flat) -> dict[str, Any]:
        """Their one key stands for all of attention's biases, so it is on if we have any."""
        biased = ours["decoder.attention_bias"] or ours["decoder.qkv_bias"]
        return super().write(ours | {"decoder.attention_bias": biased})


class GPT1(Decoder):
    model_type, classes, language_model = "openai-gpt", "OpenAIGPT", "LMHeadModel"
    settings = _GPT_SIZES | {
        "vocab_size": ("vocab_size", 40478),
        "n_positions": ("max_positions", 512),
        "afn": ("@.activation", "gelu"),
    }
    implied = {"@.norm_placement": "post"}
    inert = ("n_ctx", "n_special", "predict_special_tokens", "is_decoder")
    dropout = (("resid_pdrop", "embd_pdrop"), ("attn_pdrop",), ())
    activations = {"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"}
    weights = _GPT_LAYERS | table(
        "",
        "",
        {"embedding": "~tokens_embed", "decoder/positions": "~positions_embed", "unembedding": "lm_head"},
    )
    heads = {"classify": Decoder.heads["classify"]}


class GPT2(Decoder):
    model_type, classes, language_model = "gpt2", "GPT2", "LMHeadModel"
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
    inert = (*GPT1.inert, "reorder_and_upcast_attn")
    dropout = GPT1.dropout
    weights = _GPT_LAYERS | _GPT2_ENDS


class GPTNeo(Decoder):
    model_type, classes = "gpt_neo", "GPTNeo"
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
    inert = ("is_decoder",)
    dropout = (("resid_dropout", "embed_dropout"), ("attention_dropout",), ())
    weights = _GPT2_ENDS | table(
        _LAYERS,
        "~h.*.",
        {
            **attention("attention", "attn.attention.", "q_proj", "k_proj", "v_proj", "out_proj"),
            **_GPT_NORMS,
            **_GPT_MLP,
        },
    )

    def read(self, theirs: Mapping[str, Any]) -> Flat:
        ours = super().read(theirs)
        runs = theirs.get("attention_types") or [[["global", "local"], 12]]
        expanded = (kind for pattern, times in runs if pattern for _ in range(times) for kind in pattern)
        kinds = theirs.get("attention_layers") or list(itertools.islice(expanded, 1 << 16))
        if len(kinds) != ours["decoder.layers"] or set(kinds) - {"global", "local"}:
            raise Unsupported("attention_types", runs, "'global' or 'local' for each layer")
        windows = [theirs.get("window_size", 256) if kind == "local" else None for kind in kinds]
        period = next(n for n in range(1, len(kinds) + 1) if windows == windows[:n] * (len(kinds) // n))
        return ours | {"decoder.windows": tuple(windows[:period])}

    def write(self, ours: Flat) -> dict[str, Any]:
        windows = ours["decoder.windows"]
        pattern = ["local" if window else "global" for window in windows]
        return super().write(ours) | {
            "attention_types": [[pattern, ours["decoder.layers"] // len(windows)]],
            "window_size": max(filter(None, windows), default=256),
        }


class GPTNeoX(Decoder):
    model_type, classes, prefix = "gpt_neox", "GPTNeoX", "gpt_neox."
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
    special = (*KEYS, "rotary_emb_base", "rotary_pct")
    inert = ("is_decoder",)
    dropout = (("hidden_dropout",), ("attention_dropout",), ())
    weights = table(
        "",
        "",
        {
            "embedding": "~embed_in",
            "decoder/norm": "~final_layer_norm",
            "unembedding": WeightRule("embed_out", aliases=("lm_head",)),
        },
    ) | table(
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

    def read(self, theirs: Mapping[str, Any]) -> Flat:
        ours = super().read(theirs) | read_rope(theirs, ("rotary_emb_base", 10000), ("rotary_pct", 0.25))
        return ours | {"decoder.block": "parallel" if ours["decoder.separate_norms"] else "serial"}

    def write(self, ours: Flat) -> dict[str, Any]:
        theirs = write_rope(ours)
        own_keys = {
            "rotary_emb_base": theirs.pop("rope_theta"),
            "rotary_pct": ours["decoder.rotary_fraction"],
        }
        return super().write(ours) | theirs | own_keys


class Llama(Decoder):
    model_type, classes, prefix = "llama", "Llama", "model."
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
    special = KEYS
    inert = ("pretraining_tp", "is_llama_config", "is_decoder")
    dropout = ((), ("attention_dropout",), ())
    weights = table(
        "", "", {"embedding": "~embed_tokens", "decoder/norm": "~norm", "unembedding": "lm_head"}
    ) | table(
        _LAYERS,
        "~layers.*.",
        {
            **attention("attention", "self_attn.", "q_proj", "k_proj", "v_proj", "o_proj"),
            **{f"mlp/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
            "attention_norm": "input_layernorm",
            "mlp_norm": "post_attention_layernorm",
        },
    )
    heads = Decoder.heads | {"tag": Head("score"), "span": Head("qa_outputs", prefix="transformer.")}

    def read(self, theirs: Mapping[str, Any]) -> Flat:
        ours = super().read(theirs) | read_rope(theirs, ("rope_theta", 10000), ("partial_rotary_factor", 1))
        if (fraction := ours["decoder.rotary_fraction"]) != 1:
            raise Unsupported("partial_rotary_factor", fraction, "only 1, as transformers' Llama does")
        return ours

    def write(self, ours: Flat) -> dict[str, Any]:
        return super().write(ours) | write_rope(ours)
