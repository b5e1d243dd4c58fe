"""Encoder-decoders against transformers on PyTorch. We pack a row; they get one example in each."""

import pytest

from tests.reference import weights
from tests.reference.compare import (
    BOS,
    EOS,
    IGNORED,
    PAD,
    assert_same,
    inputs,
    labels,
    ours,
    theirs,
    unpacked,
)

pytestmark = pytest.mark.reference
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 256, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": PAD}
BART = {"d_model": 64, "max_position_embeddings": 128, "pad_token_id": PAD, "bos_token_id": BOS} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 256}.items()
}
LONG = "data.seq_len=600"  # both stacks then reach past the last bucket, at 128


def translated(batch, model, smoothing=0.0, **more):
    """For `assert_same`. They make the decoder's input themselves, from the labels."""
    from torch.nn.functional import cross_entropy

    wanted = unpacked(batch.tokens, labels(batch), IGNORED)
    output, real = model(**inputs(batch.source), labels=wanted, **more), wanted != IGNORED
    logits = output.logits[real]
    loss = cross_entropy(logits, wanted[real], label_smoothing=smoothing) if smoothing else output.loss
    return lambda _: (loss, logits)


def test_t5(workspace):
    objective, batch = ours(workspace, "t5-tiny", LONG, rows=2)
    assert batch.targets.shape[1] > 128
    model = theirs("T5ForConditionalGeneration", **T5)
    assert_same(objective, batch, model, weights.T5, translated(batch, model))


@pytest.mark.thorough
def test_t5_1_1(workspace, tmp_path):
    import torch

    (tmp_path / "recipe.yaml").write_text("extends: [t5-tiny, models/t5-1.1]")
    objective, batch = ours(workspace, tmp_path / "recipe.yaml", LONG, rows=2)
    model = theirs(
        "T5ForConditionalGeneration", feed_forward_proj="gated-gelu", tie_word_embeddings=False, **T5
    )
    # That setting only drops their scaling; they untie the output layer when a checkpoint has its own.
    model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.shared.weight))
    assert_same(objective, batch, model, weights.T5, translated(batch, model))


def test_ul2_s_block_on_packed_pairs(workspace):
    objective, batch = ours(workspace, "ul2-tiny", paired=True)
    assert batch.source.segments.max() == 3
    model = theirs("T5ForConditionalGeneration", feed_forward_proj="gated-silu", **T5)
    assert_same(objective, batch, model, weights.T5, translated(batch, model))


def test_bart(workspace):
    objective, batch = ours(workspace, "bart-tiny")
    assert batch.source.segments.max() > 1
    model = theirs("BartForConditionalGeneration", decoder_start_token_id=EOS, **BART)
    assert_same(objective, batch, model, weights.BART, translated(batch, model))


def test_mbart(workspace):
    objective, batch = ours(workspace, "mbart-tiny")
    model = theirs("MBartForConditionalGeneration", scale_embedding=True, **BART)
    # They would take the language's tag from the end of the labels, where we do not predict one.
    run = translated(batch, model, decoder_input_ids=unpacked(batch.tokens, batch.tokens.ids))
    assert_same(objective, batch, model, weights.BART, run)


def test_the_2017_transformer_on_packed_pairs(workspace):
    objective, batch = ours(workspace, "transformer-tiny", paired=True)
    assert batch.source.segments.max() == 3
    unused = r"embed_positions|_proj\.bias"  # their sinusoids, and biases that the paper lacks, which stay 0
    paper = {"activation_function": "relu", "scale_embedding": True, "decoder_start_token_id": PAD}
    model = theirs("MarianMTModel", unused, **BART, **paper)
    model.model.shared.padding_idx = model.model.decoder.embed_tokens.padding_idx = None  # we train the start
    assert_same(objective, batch, model, weights.BART, translated(batch, model, smoothing=0.1), unused)
