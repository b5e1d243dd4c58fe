"""Recurrent blocks as any other decoder. tests/reference compares them with PyTorch's cells."""

import pytest

import llm
from llm.planning.counts import count


def test_choosing_a_cell_drops_the_inherited_keys_of_attention():
    chosen = llm.load_recipe("llama-tiny", ["model.decoder={block: gru, positions: none}"]).model.decoder
    assert (chosen.heads, chosen.kv_heads, chosen.gated, chosen.norm) == (0, None, False, "rms")


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("lstm-tiny", "model.decoder.heads=4", "heads is for block serial or parallel or evolved, not lstm"),
        ("lstm-tiny", "model.decoder.block=serial", "a serial block needs heads"),
        ("llama-tiny", "model.decoder.block=lstm", "set positions=none"),
        ("bert-tiny", "model.encoder.block=lstm", "a decoder without an encoder"),
        ("lstm-tiny", "objective.kind=prefix", "needs attention"),
        ("lstm-tiny", "objective.kind=cbow", "it trains an embeddings-only model"),
        ("gpt-tiny", "model.decoder=null", "give it a model.encoder or a model.decoder"),
        ("cbow-tiny", "model.output_bias=true", "output_bias needs an encoder or a decoder"),
        ("cbow-tiny", "train.dropout=0.1", "needs train.dropout=0"),
        ("cbow-tiny", "objective.z_loss=0.1", "needs no objective.z_loss"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(cli, name, override, message):
    assert message in cli("plan", name, override, status=2).err


@pytest.mark.parametrize(("name", "gates"), [("rnn-tiny", 1), ("gru-tiny", 3), ("lstm-tiny", 4)])
def test_flops_are_those_of_two_matrices_for_each_gate(cli, name, gates):
    assert count(llm.load_recipe(name)).sample_flops == 6 * 128 * (2 * gates * 2 * 64**2 + 4096 * 64)
    assert "only for Transformers" in cli("plan", name, "--target", "h100-8", status=2).err
