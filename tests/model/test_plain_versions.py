"""Models that have no released implementation to compare with, against `plain.py`."""

import dataclasses

import jax
import numpy as np
import pytest

from llm import load_recipe
from llm.config.recipe import model_config
from llm.data.rows import PADDING, Rows
from llm.model.transformer import PLAIN, Transformer
from llm.tokenizer import load_tokenizer
from llm.training.build import build_objective
from llm.training.inputs import make_collator
from tests.helpers import random_params
from tests.model import plain

BYTES = load_tokenizer("bytes")
EOS, START, HEADS = BYTES.eos, BYTES.special_tokens["<pad>"], 2
SMALL = f"model.vocab_size={BYTES.vocab_size} model.width=16 data.seq_len=20 model.decoder.heads={HEADS}"
MODELS = {
    "gopher": "",
    "palm": "model.decoder.head_width=12",  # as in the largest, the heads are wider than the model
    "meena": f"model.encoder.heads={HEADS} model.encoder.layers=2 model.decoder.layers=2",
}


def examples(name, generator):
    """Our rows; and for each example, the plain version's inputs and its targets."""
    if name != "meena":
        ids = generator.integers(256, size=(2, 21), dtype=np.int32)
        ids[0, 7] = EOS  # attention crosses it
        return Rows.of(ids), [([row[:-1]], row[1:]) for row in ids]
    # Two pairs and some padding share a row, and the longer one is wider than any convolution.
    sides = [[*generator.integers(256, size=size), EOS] for size in (11, 3, 4, 12)]
    row = np.pad(np.concatenate(sides), (0, 6), constant_values=PADDING).astype(np.int32)
    pairs = zip(sides[::2], sides[1::2], strict=True)
    return Rows.of(row[None], paired=True), [
        ([source, [START, *target[:-1]]], target) for source, target in pairs
    ]


@pytest.mark.parametrize("name", MODELS)
def test_logits_loss_and_gradients(name):
    recipe, generator = (
        load_recipe(f"{name}-tiny", f"{SMALL} {MODELS[name]}".split()),
        np.random.default_rng(0),
    )
    collator = dataclasses.replace(make_collator(recipe, {}, BYTES), paired=name == "meena")
    objective, config = build_objective(recipe, collator, PLAIN.replace(loss_chunk=16)), model_config(recipe)
    (rows, alone), params = examples(name, generator), random_params(config)
    batch = collator.batch(rows)

    def ours(params):
        (term,) = objective.loss({"backbone": params}, batch, jax.random.key(0)).terms.values()
        return term.total / term.weight, Transformer(config).apply(
            {"params": params}, batch.tokens, batch.source
        )

    def theirs(params):
        logits = np.concatenate([getattr(plain, name)(params, *inputs, HEADS) for inputs, _ in alone])
        targets = np.concatenate([targets for _, targets in alone])
        return plain.loss(logits, targets, 1e-4 if name == "palm" else 0), logits

    quick = {"xla_backend_optimization_level": 0}  # compiling takes far longer than running
    (loss, logits), gradients = jax.jit(jax.value_and_grad(ours, has_aux=True), compiler_options=quick)(
        params
    )
    leaves, tree = jax.tree.flatten(jax.tree.map(np.float64, params))
    expected_loss, expected_logits = theirs(tree.unflatten(leaves))
    (weights,) = batch.weights.values()
    np.testing.assert_allclose(logits[weights > 0], expected_logits, atol=1e-4, rtol=0)
    assert float(loss) == pytest.approx(expected_loss, abs=1e-4)

    # Each weight moves in inverse proportion to its gradient's size, so that small gradients count as much.
    gradients, step = jax.tree.leaves(jax.tree.map(np.float64, gradients)), 1e-9
    for _ in range(4):
        direction = [generator.normal(size=x.shape) / np.linalg.norm(x) for x in gradients]
        up, down = (
            theirs(tree.unflatten([x + sign * step * d for x, d in zip(leaves, direction, strict=True)]))[0]
            for sign in (1, -1)
        )
        slope = sum(map(np.vdot, gradients, direction))
        assert slope == pytest.approx((up - down) / (2 * step), abs=1e-4)
