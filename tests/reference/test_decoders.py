"""Decoders against transformers on PyTorch."""

import pytest

from tests.helpers import thorough
from tests.reference import weights
from tests.reference.compare import assert_same, ours, theirs, unpacked

pytestmark = pytest.mark.reference
UNPACKED = ("data.seq_len=150", "data.mask_documents=false")


def next_token(batch, logits_of):
    """For `assert_same`. Their own loss would want one more position, for the last target."""
    from torch.nn.functional import cross_entropy

    logits = logits_of(unpacked(batch.tokens, batch.tokens.ids)).flatten(0, 1)
    return lambda _: (cross_entropy(logits, unpacked(batch.tokens, batch.targets).flatten()), logits)


@pytest.mark.parametrize("settings", [thorough({}), {"n_inner": 40, "layer_norm_epsilon": 0.1}])
def test_gpt_2(workspace, settings):
    own = ["model.decoder.mlp_width=40", "model.decoder.norm_epsilon=0.1"] if settings else []
    objective, batch = ours(workspace, "gpt-tiny", *own, *UNPACKED, rows=2)
    model = theirs("GPT2LMHeadModel", n_embd=64, n_layer=2, n_head=4, n_positions=150, **settings)
    assert_same(objective, batch, model, weights.GPT2, next_token(batch, lambda ids: model(ids).logits))


@pytest.mark.parametrize(("groups", "epsilon", "tied"), [(2, 1e-5, False), thorough(1, 0.1, True)])
def test_llama(workspace, groups, epsilon, tied):
    own = f"model.decoder={{kv_heads: {groups}, norm_epsilon: {epsilon}, head_width: 12, rotary_base: 500}}"
    objective, batch = ours(workspace, "llama-tiny", own, f"model.tie_embeddings={tied}", *UNPACKED, rows=2)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings = {"num_key_value_heads": groups, "rms_norm_eps": epsilon, "head_dim": 12, "rope_theta": 500}
    model = theirs("LlamaForCausalLM", tie_word_embeddings=tied, **sizes, **settings)
    assert_same(objective, batch, model, weights.LLAMA, next_token(batch, lambda ids: model(ids).logits))


def test_gpt_1(workspace):
    objective, batch = ours(workspace, "gpt1-tiny")
    model = theirs("OpenAIGPTLMHeadModel", n_embd=64, n_layer=2, n_head=4, n_positions=128)
    assert_same(objective, batch, model, weights.GPT1, next_token(batch, lambda ids: model(ids).logits))


def test_lamda_is_t5_s_decoder_with_scaled_scores(workspace):
    objective, batch = ours(workspace, "lamda-tiny", "data.seq_len=160", rows=2)  # past the last bucket
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 256, "num_layers": 2, "num_heads": 4}
    model = theirs("T5ForConditionalGeneration", feed_forward_proj="gated-gelu", **sizes)
    for block in model.decoder.block:
        block.layer[0].SelfAttention.q.register_forward_hook(lambda _, __, queries: queries * 16**-0.5)
    run = next_token(batch, lambda ids: model.lm_head(model.decoder(ids).last_hidden_state * 64**-0.5))
    assert_same(objective, batch, model, weights.T5, run, unused=r"^encoder|layer\.1\.")
