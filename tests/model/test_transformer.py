import jax
import numpy as np
import pytest

from llm import load_recipe
from llm.config import recipe
from llm.config.model import Execution
from llm.data.packing import pack
from llm.model import flops, params, transformer
from llm.model.dropout import Dropout
from llm.model.kv_cache import KVCache
from llm.model.transformer import PLAIN, Transformer
from llm.types import Tokens
from tests.helpers import STACKS, assert_trees_close, model_config, random_params

FAST = Execution(dtype="float32", attention="blocked", layers="unroll")
IDS = np.random.default_rng(0).integers(1, 101, (2, 24), dtype=np.int32)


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

    def rotate(x):
        turns = np.exp(1j * np.arange(T)[:, None, None] / stack.rotary_base ** (np.arange(0, K, 2) / K))
        turned = (x[..., : K // 2] + 1j * x[..., K // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1) if stack.positions == "rotary" else x

    x = params["embedding"]["embedding"][ids]
    if stack.positions == "learned":
        x = x + params["decoder"]["positions"]["embedding"][:T]
    for n in range(stack.layers):
        layer = jax.tree.map(lambda leaf, n=n: leaf[n], params["decoder"]["layers"])
        h, attention, mlp = norm(x, layer["attention_norm"]), layer["attention"], layer["mlp"]
        q, k, v = (dense(h, attention[name]) for name in ("query", "key", "value"))
        k, v = np.repeat(rotate(k), H // G, 1), np.repeat(v, H // G, 1)
        window = stack.windows[n % len(stack.windows)] or T
        scores = np.exp(np.einsum("thk,shk->hts", rotate(q), k) / np.sqrt(K)) * (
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
    assert_trees_close(logits(config, pack(IDS, 0, False))[0], numpy_logits(config, IDS[0]))


@pytest.mark.parametrize("stack", [*STACKS, "lstm"])
def test_no_token_sees_the_future(stack):
    changed = IDS.copy()
    changed[:, 13:] = changed[:, 13:] % 100 + 1
    before, after = (logits(model_config(stack), pack(ids, 0, True)) for ids in (IDS, changed))
    np.testing.assert_array_equal(before[:, :13], after[:, :13])
    assert np.abs(before[:, 13] - after[:, 13]).max() > 0.1


@pytest.mark.parametrize("stack", STACKS)
def test_packed_equals_unpacked(stack):
    config, ids = model_config(stack), IDS[:1].copy()
    ids[0, [7, 9]] = 0
    alone = np.concatenate([numpy_logits(config, part) for part in np.split(ids[0], [7, 9])])
    assert_trees_close(logits(config, pack(ids, 0, True))[0], alone)
    assert np.abs(logits(config, pack(ids, 0, False))[0] - alone).max() > 0.1


@pytest.mark.parametrize(
    ("stack", "options"),
    [(stack, options) for stack in STACKS for options in (PLAIN, FAST)]
    + [(name, PLAIN) for name in ("gpt1-tiny", "gopher-tiny", "palm-tiny", "lamda-tiny", "rnn-tiny")],
)
def test_cached_decoding_equals_the_full_pass(stack, options):
    config = (
        model_config(stack)
        if stack in STACKS
        else recipe.model_config(load_recipe(stack, ["model.width=32"]))
    )
    model, variables = Transformer(config, options), {"params": random_params(config)}

    @jax.jit
    def step(tokens, cache):
        hidden, cache = model.bind(variables).decode(tokens, cache)
        return model.bind(variables).unembed(hidden), cache

    tokens, cache, parts = pack(IDS, 0, False), KVCache.empty(2, 30), []
    for start, end in [(0, 9), *((n, n + 1) for n in range(9, 24))]:
        part, cache = step(Tokens(tokens.ids[:, start:end], tokens.positions[:, start:end]), cache)
        parts.append(part)
    assert_trees_close(np.concatenate(parts, 1), logits(config, tokens))


def test_execution_options_change_no_gradient_even_with_dropout():
    config = model_config("banded")

    def gradients(**changes):
        def loss(params):
            model = Transformer(config, FAST.replace(**changes), Dropout.of(0.1, 0.1, 0.1))
            bound = model.bind({"params": params}, rngs={"dropout": jax.random.key(0)})
            return jax.numpy.sin(bound.decode(pack(IDS, 0, True))[0]).mean()

        return jax.jit(jax.grad(loss))(random_params(config))

    expected = gradients()
    for changes in [{"layers": "scan"}, {"remat": "dots"}, {"layers": "scan", "remat": "full"}]:
        assert_trees_close(gradients(**changes), expected, 1e-5)


def test_bfloat16_is_close_to_float32():
    config, tokens = model_config("llama"), pack(IDS, 0, True)
    low, high = logits(config, tokens, FAST.replace(dtype="bfloat16")), logits(config, tokens)
    assert 1e-4 < np.linalg.norm(low - high) / np.linalg.norm(high) < 0.05


def test_no_gradient_is_summed_over_tokens_in_bfloat16():
    config = model_config("gpt")
    model = Transformer(config, FAST.replace(dtype="bfloat16"))
    gradient = jax.grad(lambda params: model.apply({"params": params}, pack(IDS, 0, True)).sum())
    lines = jax.jit(gradient).lower(random_params(config)).as_text().splitlines()
    sums = [line for line in lines if "stablehlo.reduce(" in line and "tensor<48x" in line]
    assert sums
    assert not [line for line in sums if "bf16" in line]


def fresh(config):
    return jax.jit(lambda: params.unboxed(transformer.named_weights(config, jax.random.key(0))))()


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
    assert flops.hidden_flops(config, pack(np.array([[1, 1, 1, 1, 1, 1, 1, 0]]), 0, True)) == expected
