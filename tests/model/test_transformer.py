import functools

import jax
import numpy as np
import pytest

from llm import load_recipe
from llm.config import recipe
from llm.config.model import Execution, LayerGroup, LayerSpec, Rope, StackConfig
from llm.data.packing import pack_documents
from llm.model import flops, params, transformer
from llm.model.context import EncoderOutput, cross_context
from llm.model.dropout import Dropout
from llm.model.kv_cache import KVCache, cached_context
from llm.model.transformer import PLAIN, Transformer
from llm.model.variants.two_stream import Memory, two_stream_context
from llm.types import Tokens
from tests.helpers import LLAMA, STACKS, assert_trees_close, model_config, random_params, thorough

FAST = Execution(dtype="float32", attention="blocked", layers="unroll")
IDS = np.random.default_rng(0).integers(1, 101, (2, 24), dtype=np.int32)


class Grouped(StackConfig):
    """One first layer, and then five: a pattern of two with a remainder. Some have no RoPE."""

    @property
    def groups(self):
        pattern = LayerSpec(4, Rope(50.0)), LayerSpec(None, None)
        return LayerGroup("layers", 1, (LayerSpec(7, Rope(500.0)),)), LayerGroup("later", 5, pattern)


GROUPED = model_config("llama", decoder=Grouped(**LLAMA | {"layers": 6}))


def logits(config, tokens, options=FAST):
    return np.asarray(jax.jit(Transformer(config, options).apply)({"params": random_params(config)}, tokens))


def numpy_logits(config, ids):
    """One row, written from the papers' descriptions, in float64."""
    params = jax.tree.map(np.float64, random_params(config))
    stack, T, (H, G, K) = config.decoder, len(ids), config.heads(config.decoder)

    def norm(x, p):
        x = x - x.mean(-1, keepdims=True) if stack.norm == "layer" else x
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + stack.norm_epsilon) * p["scale"] + p.get(
            "bias", 0
        )

    def dense(x, p):
        return np.tensordot(x, p["kernel"], x.ndim - 1) + p.get("bias", 0)

    def rotate(x, base):
        if base is None:
            return x
        turns = np.exp(1j * np.arange(T)[:, None, None] / base ** (np.arange(0, K, 2) / K))
        turned = (x[..., : K // 2] + 1j * x[..., K // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    # Each layer's group, index in it, window and base.
    if config is GROUPED:
        later = [(4, 50), (T, None), (4, 50), (T, None), (4, 50)]
        layers = [("layers", 0, 7, 500)] + [("later", n, *each) for n, each in enumerate(later)]
    else:
        base = stack.rotary_base if stack.positions == "rotary" else None
        layers = [
            ("layers", n, stack.windows[n % len(stack.windows)] or T, base) for n in range(stack.layers)
        ]

    x = params["embedding"]["embedding"][ids]
    if stack.positions == "learned":
        x = x + params["decoder"]["positions"]["embedding"][:T]
    for group, n, window, base in layers:
        layer = jax.tree.map(lambda leaf, n=n: leaf[n], params["decoder"][group])
        h, attention, mlp = norm(x, layer["attention_norm"]), layer["attention"], layer["mlp"]
        q, k, v = (dense(h, attention[name]) for name in ("query", "key", "value"))
        k, v = np.repeat(rotate(k, base), H // G, 1), np.repeat(v, H // G, 1)
        scores = np.exp(np.einsum("thk,shk->hts", rotate(q, base), k) / np.sqrt(K)) * (
            np.tri(T) - np.tri(T, k=-window)
        )
        x = x + dense(np.einsum("hts,shk->thk", scores / scores.sum(-1, keepdims=True), v), attention["out"])
        h = norm(x, layer["mlp_norm"])
        up = dense(h, mlp["up"])
        if stack.gated:
            gate = dense(h, mlp["gate"])
            x = x + dense(up * gate / (1 + np.exp(-gate)), mlp["down"])
        else:
            x = x + dense(up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))), mlp["down"])
    return norm(x, params["decoder"]["norm"]) @ params.get("unembedding", params["embedding"])["embedding"].T


@pytest.mark.smoke
@pytest.mark.parametrize("stack", STACKS)
def test_logits_equal_numpy(stack):
    config = model_config(stack)
    assert_trees_close(logits(config, pack_documents(IDS, 0, False))[0], numpy_logits(config, IDS[0]))


@pytest.mark.parametrize("options", [PLAIN, thorough(FAST)], ids=["scan", "unroll"])
def test_groups_of_layers_with_specs_of_their_own_and_a_remainder_equal_numpy(options):
    assert_trees_close(
        logits(GROUPED, pack_documents(IDS, 0, False), options)[0], numpy_logits(GROUPED, IDS[0])
    )


def test_every_kind_of_attention_context_is_a_pytree():
    config = StackConfig(layers=1, heads=1, positions="relative", query_stream=True, relative_types=True)
    tokens, states = pack_documents(IDS, 0, True)._replace(types=IDS % 2), np.ones((2, 24, 8), np.float32)
    prefill, _ = cached_context(config, tokens, KVCache.empty(2, 30))
    cross = cross_context(tokens, EncoderOutput(states[:, :5], None), prefill)
    two_streams = two_stream_context(config, tokens, IDS[:, :3] % 24, Memory(2, 4, 4))
    for context, keys in [(prefill, 24), (cross, 5), (two_streams, 28)]:
        traced = jax.eval_shape(lambda context: (context, context.key_inputs(states)), context)
        assert traced[0].max_cache_len == context.max_cache_len and traced[1].shape == (2, keys, 8)


@pytest.mark.parametrize("stack", [thorough("gpt"), "banded", thorough("llama"), "lstm"])
def test_no_token_sees_the_future(stack):
    changed = IDS.copy()
    changed[:, 13:] = changed[:, 13:] % 100 + 1
    before, after = (logits(model_config(stack), pack_documents(ids, 0, True)) for ids in (IDS, changed))
    np.testing.assert_array_equal(before[:, :13], after[:, :13])
    assert np.abs(before[:, 13] - after[:, 13]).max() > 0.1


@pytest.mark.parametrize("stack", [thorough("gpt"), "banded", "llama"])
def test_packed_equals_unpacked(stack):
    config, ids = model_config(stack), IDS[:1].copy()
    ids[0, [7, 9]] = 0
    alone = np.concatenate([numpy_logits(config, part) for part in np.split(ids[0], [7, 9])])
    assert_trees_close(logits(config, pack_documents(ids, 0, True))[0], alone)
    assert np.abs(logits(config, pack_documents(ids, 0, False))[0] - alone).max() > 0.1


@pytest.mark.parametrize(
    ("stack", "options"),
    [
        ("grouped", PLAIN),
        ("banded", FAST),
        *((name, PLAIN) for name in ("gopher-tiny", "lamda-tiny", "rnn-tiny")),
        *(thorough(name, PLAIN) for name in (*STACKS, "gpt1-tiny", "palm-tiny")),
        *(thorough(name, FAST) for name in ("gpt", "llama", "grouped")),
    ],
)
def test_cached_decoding_equals_the_full_pass(stack, options):
    if stack.endswith("-tiny"):
        config = recipe.model_config(load_recipe(stack, ["model.width=32"]))
    else:
        config = GROUPED if stack == "grouped" else model_config(stack)
    model, variables = Transformer(config, options), {"params": random_params(config)}

    @jax.jit
    def step(tokens, cache):
        hidden, cache = model.bind(variables).decode(tokens, cache)
        return model.bind(variables).unembed(hidden), cache

    tokens = pack_documents(IDS, 0, False)
    first, cache = step(Tokens(tokens.ids[::-1, :9], tokens.positions[:, :9]), KVCache.empty(2, 30))
    parts, cache = [np.asarray(first)[::-1]], jax.jit(KVCache.take)(cache, np.array([1, 0]))
    for n in range(9, 24):
        part, cache = step(Tokens(tokens.ids[:, n : n + 1], tokens.positions[:, n : n + 1]), cache)
        parts.append(part)
    assert_trees_close(np.concatenate(parts, 1), logits(config, tokens))


@functools.cache
def gradients_with_dropout(stack, options):
    config = model_config(stack)

    def loss(params):
        model = Transformer(config, options, Dropout.of(0.1, 0.1, 0.1))
        bound = model.bind({"params": params}, rngs={"dropout": jax.random.key(0)})
        return jax.numpy.sin(bound.decode(pack_documents(IDS, 0, True))[0]).mean()

    return jax.jit(jax.grad(loss))(random_params(config))


@pytest.mark.parametrize(
    ("stack", "layers", "remat"),
    [
        ("gpt", "scan", "full"),
        thorough("banded", "scan", "full"),
        thorough("banded", "scan", "none"),
        thorough("banded", "unroll", "dots"),
    ],
)
def test_execution_options_change_no_gradient_even_with_dropout(stack, layers, remat):
    found = gradients_with_dropout(stack, FAST.replace(layers=layers, remat=remat))
    assert_trees_close(found, gradients_with_dropout(stack, FAST), 1e-5)


def test_bfloat16_is_close_to_float32():
    config, tokens = model_config("llama"), pack_documents(IDS, 0, True)
    low, high = logits(config, tokens, FAST.replace(dtype="bfloat16")), logits(config, tokens)
    assert 1e-4 < np.linalg.norm(low - high) / np.linalg.norm(high) < 0.05


def test_no_gradient_is_summed_over_tokens_in_bfloat16():
    config = model_config("gpt")
    model = Transformer(config, FAST.replace(dtype="bfloat16"))
    gradient = jax.grad(lambda params: model.apply({"params": params}, pack_documents(IDS, 0, True)).sum())
    lines = jax.jit(gradient).lower(random_params(config)).as_text().splitlines()
    sums = [line for line in lines if "stablehlo.reduce(" in line and "tensor<48x" in line]
    assert sums
    assert not [line for line in sums if "bf16" in line]


def fresh(config):
    return jax.jit(lambda: params.unboxed(transformer.init_boxed(config, jax.random.key(0))))()


def test_fresh_weights_follow_t5():
    settings = ["model.encoder.head_width=32", f"model.init_std={load_recipe('t5-base').model.init_std}"]
    params = fresh(recipe.model_config(load_recipe("t5-tiny", settings)))
    attention, mlp = (params["encoder"]["layers"][name] for name in ("attention", "mlp"))
    found = [params["embedding"]["embedding"], *(attention[n]["kernel"] for n in ("query", "key", "out"))]
    deviations = [np.std(x) for x in [*found, mlp["down"]["kernel"]]]
    assert deviations == pytest.approx(np.array([1, 64 * 32, 64, 4 * 32, 256]) ** -0.5, rel=0.03)


def test_fresh_weights_follow_gpt_2():
    params = fresh(model_config("banded", width=64))
    layers = params["decoder"]["layers"]
    assert np.std(layers["mlp"]["up"]["kernel"]) == pytest.approx(0.02, rel=0.03)
    assert np.std(layers["mlp"]["down"]["kernel"]) == pytest.approx(0.02 / np.sqrt(8), rel=0.03)
    assert np.std(layers["attention"]["out"]["kernel"]) == pytest.approx(0.02 / np.sqrt(8), rel=0.03)
    matrices = [matrix.ravel() for name in ("query", "key") for matrix in layers["attention"][name]["kernel"]]
    assert np.abs(np.corrcoef(matrices) - np.eye(8)).max() < 0.1


def test_flops_count_only_the_keys_that_are_seen():
    config = model_config("banded")
    matrices = 4 * 12 * 32 * 32
    dense, banded = 1 + 2 + 3 + 4 + 5 + 6 + 7 + 1, 1 + 2 + 3 + 4 + 5 + 5 + 5 + 1
    expected = 3 * (2 * matrices * 8 + 2 * (dense + banded) * 2 * 2 * 32)
    assert (
        flops.hidden_flops(config, pack_documents(np.array([[1, 1, 1, 1, 1, 1, 1, 0]]), 0, True)) == expected
    )
