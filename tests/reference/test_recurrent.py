"""Recurrent blocks against PyTorch's cells, and word vectors against gensim's reader."""

import jax
import numpy as np
import pytest

from llm.convert.opening import open_model
from tests.helpers import assert_trees_close, random_params
from tests.reference.compare import ours, step, unpacked

pytestmark = pytest.mark.reference


@pytest.mark.parametrize(("name", "cell"), [("rnn", "RNNCell"), ("gru", "GRUCell"), ("lstm", "LSTMCell")])
def test_a_packed_row_equals_pytorch_s_cells_on_each_document(workspace, name, cell):
    import torch
    from torch.func import functional_call
    from torch.nn import functional

    objective, batch = ours(workspace, f"{name}-tiny", "model.width=24")
    assert batch.tokens.segments.max(1).min() > 2
    params = random_params(objective._model.config)
    (loss, seen), gradients = step(objective, {"backbone": params}, batch)

    theirs = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), params)
    table, layers = theirs["embedding"]["embedding"], theirs["decoder"]["layers"]
    x, module = table[unpacked(batch.tokens, batch.tokens.ids)], getattr(torch.nn, cell)(24, 24)
    for n in range(2):
        weights = {}
        for side, part in (("ih", layers["input"]), ("hh", layers["recurrence"])):
            weights |= {
                f"weight_{side}": part["kernel"][n].flatten(1).T,
                f"bias_{side}": part["bias"][n].flatten(),
            }
        state, outputs = None, []
        for token in functional.layer_norm(
            x, [24], layers["norm"]["scale"][n], layers["norm"]["bias"][n]
        ).unbind(1):
            state = functional_call(module, weights, (token, state))
            outputs.append(state[0] if name == "lstm" else state)
        x = x + torch.stack(outputs, 1)
    norm, real = theirs["decoder"]["norm"], unpacked(batch.tokens, 1) > 0
    logits = functional.layer_norm(x, [24], norm["scale"], norm["bias"])[real] @ table.T
    expected = functional.cross_entropy(logits, unpacked(batch.tokens, batch.targets)[real])
    expected.backward()

    np.testing.assert_allclose(seen["logits"].reshape(logits.shape), logits.detach(), atol=1e-4)
    found = jax.tree.map(lambda x: x.grad.numpy(), theirs)
    assert_trees_close((loss, gradients["backbone"]), (expected.item(), found), 1e-5)


def test_gensim_reads_every_vector_exactly(cli, trained, tmp_path):
    from gensim.models import KeyedVectors

    cli("convert", trained, "--to", "word2vec", "--out", tmp_path / "vectors.txt")
    vectors, model = KeyedVectors.load_word2vec_format(tmp_path / "vectors.txt"), open_model(trained)
    assert vectors.index_to_key == model.tokenizer.vocabulary()
    np.testing.assert_array_equal(vectors.vectors, model.weights["backbone/embedding/embedding"].whole())
