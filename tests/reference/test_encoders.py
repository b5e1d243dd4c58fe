"""Encoders against transformers on PyTorch."""

import jax
import numpy as np
import pytest

from tests.helpers import thorough
from tests.reference import weights
from tests.reference.compare import (
    IGNORED,
    assert_same,
    inputs,
    labels,
    ours,
    predicted,
    theirs,
    unpacked,
)

pytestmark = pytest.mark.reference
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
XLNET = {"d_model": 64, "d_inner": 256, "n_layer": 2, "n_head": 4, "d_head": 16}


def masked(batch, model, **more):
    """For `assert_same`: a model whose only task is to fill in the masks."""
    wanted = unpacked(batch.tokens, labels(batch), IGNORED)
    output = model(**inputs(batch.tokens), labels=wanted, **more)
    return lambda _: (output.loss, output.logits[wanted != IGNORED])


@pytest.mark.parametrize(
    ("recipe", "name", "settings", "table", "label"),
    [
        ("bert-tiny", "BertForPreTraining", {}, weights.BERT, "next_sentence_label"),
        (
            "albert-tiny",
            "AlbertForPreTraining",
            {"embedding_size": 32},
            weights.ALBERT,
            "sentence_order_label",
        ),
    ],
    ids=["bert", "albert"],
)
def test_masked_tokens_and_a_sentence_task(workspace, recipe, name, settings, table, label):
    import torch

    objective, batch = ours(workspace, recipe, rows=6)
    model, tokens = theirs(name, **SIZES, **settings), batch.tokens
    assert set(batch.extras["sentence"]) == {0, 1}
    wanted = unpacked(tokens, labels(batch), IGNORED)
    given = {"labels": wanted, label: torch.tensor(batch.extras["sentence"]).long()}
    loss, logits, classes = model(**inputs(tokens), token_type_ids=unpacked(tokens, tokens.types), **given)[
        :3
    ]
    assert_same(objective, batch, model, table, lambda _: (loss, logits[wanted != IGNORED], classes))


def test_roberta(workspace):
    objective, batch = ours(workspace, "roberta-tiny")
    released = {"type_vocab_size": 1, "layer_norm_eps": 1e-5, "max_position_embeddings": 128 + 2}
    model = theirs("RobertaForMaskedLM", **SIZES | released)
    assert_same(objective, batch, model, weights.ROBERTA, masked(batch, model))


def test_xlm_on_packed_translations(workspace):
    overrides = ("model.encoder.token_types=2", "data.mask_documents=true")
    objective, batch = ours(workspace, "xlm-tiny", *overrides, paired=True)
    sizes = {"emb_dim": 64, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 128, "n_langs": 2}
    model = theirs("XLMWithLMHeadModel", pad_token_id=0, **sizes)
    languages = unpacked(batch.tokens, batch.tokens.types)
    assert len(languages) == 3 * len(batch.targets)
    # Each side counts its own positions.
    positions = sum((languages == n) * ((languages == n).cumsum(1) - 1) for n in (0, 1))
    assert_same(
        objective, batch, model, weights.XLM, masked(batch, model, langs=languages, position_ids=positions)
    )


def test_electra(workspace):
    import torch

    objective, batch = ours(workspace, "electra-tiny", "model.embedding_width=48")
    half = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    discriminator = theirs("ElectraForPreTraining", embedding_size=48, **SIZES)
    generator = theirs("ElectraForMaskedLM", embedding_size=48, **SIZES | half)
    generator.electra.embeddings = discriminator.electra.embeddings
    generator.generator_lm_head.weight = discriminator.electra.embeddings.word_embeddings.weight
    # So that some samples are right, which must count as original.
    generator.generator_lm_head.bias.data[np.bincount(batch.targets[predicted(batch)]).argmax()] += 6
    shown, wanted = (unpacked(batch.tokens, x) for x in (batch.tokens.ids, labels(batch)))
    picked = wanted != IGNORED

    def run(seen):
        corrupted = unpacked(batch.tokens, seen["encoded"]).where(picked, shown)
        replaced = corrupted != wanted.where(picked, shown)
        assert 0 < replaced.sum() < picked.sum()
        guesses, verdicts = generator(shown, labels=wanted), discriminator(corrupted, labels=replaced)
        return guesses.loss + 50 * verdicts.loss, guesses.logits[picked], verdicts.logits[..., None]

    both = torch.nn.ModuleDict({"discriminator": discriminator, "generator": generator})
    assert_same(objective, batch, both, weights.ELECTRA, run)


@pytest.mark.parametrize("memory", [48, thorough(0)])
def test_xlnet_s_two_streams_part_after_part(workspace, memory):
    import torch
    from torch.nn.functional import cross_entropy, one_hot

    parts, part, reused = 3, 64, 32
    overrides = (f"data.seq_len={parts * part}", f"objective.parts={parts}", f"objective.memory={memory}")
    objective, batch = ours(workspace, "xlnet-tiny", *overrides, rows=8)
    # They read the second half of a batch backwards.
    backwards = batch.tokens.positions[:, 1] < 0
    chosen = np.concatenate([np.flatnonzero(backwards == way)[:2] for way in (False, True)])
    batch = jax.tree.map(lambda x: x[chosen], batch)
    model = theirs("XLNetLMHeadModel", bi_data=True, mem_len=memory, reuse_len=reused, **XLNET)

    columns = (batch.tokens.ids, batch.tokens.types, batch.tokens.ranks, labels(batch))
    later, mems, logits = torch.arange(part) >= reused, None, []
    for ids, types, order, wanted in zip(
        *(torch.tensor(x).long().split(part, 1) for x in columns), strict=True
    ):
        # As in the released code: each half has its own order, in which a target is seen only by later
        # targets. The second half sees all of the first, and the first none of the second.
        target = wanted != IGNORED
        hidden = target[:, None, :] & ~(target[:, :, None] & (order[:, :, None] > order[:, None, :]))
        hidden = hidden.where(later[:, None] == later, later)
        every_place = one_hot(torch.arange(part)).expand(len(ids), -1, -1).float()
        output = model(
            ids, token_type_ids=types, perm_mask=hidden.float(), target_mapping=every_place, mems=mems
        )
        mems = output.mems if memory else None
        logits.append(output.logits)
    wanted = torch.tensor(labels(batch)).long()
    logits, wanted = torch.cat(logits, 1)[wanted != IGNORED], wanted[wanted != IGNORED]
    assert_same(objective, batch, model, weights.XLNET, lambda _: (cross_entropy(logits, wanted), logits))


def test_xlnet_s_content_stream_alone(workspace):
    """As it runs after pretraining, which takes another path through our relative attention."""
    objective, _ = ours(workspace, "xlnet-tiny")
    tokens = ours(workspace, "albert-tiny")[1].tokens  # two sentences, and padding
    model, given = theirs("XLNetLMHeadModel", **XLNET), inputs(tokens)
    expected = model(**given, token_type_ids=unpacked(tokens, tokens.types)).logits[
        given["attention_mask"] > 0
    ]
    params = weights.convert(
        weights.XLNET, objective, {name: x.detach().numpy() for name, x in model.named_parameters()}
    )["backbone"]
    logits = jax.jit(objective._model.apply)({"params": params}, tokens)
    assert np.abs(logits[tokens.segments > 0] - expected.detach().numpy()).max() < 1e-4
