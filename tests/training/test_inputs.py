"""An objective, a model, corpora and a tokenizer that do not fit each other."""

import json

import pytest

from llm.tokenizer import load_tokenizer
from testing.synthetic import prepare_texts
from tests.helpers import stories


def refusal(cli, tmp_path, name, corpus, *overrides):
    arguments = [name, f"data.corpora.a.path={corpus}", *overrides]
    message = cli("train", *arguments, "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()
    assert cli("data", "show", *arguments, status=2).err == message
    return " ".join(message.split())


@pytest.mark.parametrize(
    ("recipe", "corpus", "message"),
    [
        ("gpt-tiny objective.kind=masked", "big", "trains an encoder-only model, and this is a decoder-only"),
        ("roberta-tiny objective.kind=causal", "big", "use masked or replaced_token or permutation"),
        ("t5-tiny objective.kind=prefix", "big", "use denoising or pairs"),
        ("roberta-tiny objective.kind=permutation", "big", "query_stream=true"),
        ("roberta-tiny objective.sentence_task=next", "big", "token_types=2"),
        ("bert-tiny data.mask_documents=true", "big", "mask_documents=false"),
        ("bert-tiny data.target_len=16", "big", "no data.target_len"),
        ("gpt-tiny objective.mask_rate=0.3", "big", "mask_rate"),
        ("gpt-tiny model.embedding_width=16", "big", "output_transform"),
        ("xlnet-tiny objective.parts=3", "big", "its 3 parts divide"),
        ("xlm-tiny model.encoder.token_types=1", "pairs", "token_types of at least 2"),
        ("mbart-tiny data.languages=[en]", "big", "'a' is not among data.languages"),
        ("t5-tiny data.target_len=8", "big", "target_len of at least"),
        ("t5-tiny data.seq_len=2048", "big", "only 100 sentinels"),
        ("transformer-tiny", "big", "is plain text"),
        ("transformer-tiny objective.kind=denoising", "big", "needs a noise"),
        ("gpt-tiny", "pairs", "holds pairs"),
        ("bert-tiny", "pairs", "with a sentence_task does not take"),
    ],
)
def test_a_misfit_exits_2_and_says_why(cli, workspace, tmp_path, recipe, corpus, message):
    name, *overrides = recipe.split()
    assert message in refusal(cli, tmp_path, name, workspace / corpus, *overrides)


def corpus_with(folder, *specials):
    names = ["<|endoftext|>", *specials]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    vocab = {word: n for n, word in enumerate([*names, "?", "The", "the", "cat", "sees", "."])}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": name, **flags} for n, name in enumerate(names)],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "?"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    prepare_texts(stories(100, 0), load_tokenizer(str(folder / "tokenizer.json")), folder / "corpus")
    return folder / "corpus"


@pytest.mark.parametrize(
    ("name", "specials", "missing"),
    [
        ("bert-tiny", ["[CLS]", "[SEP]"], "<mask> or [MASK]"),
        ("xlnet-tiny", ["<sep>"], "<cls>"),
        ("t5-tiny", ["<pad>"], "<extra_id_0>"),
        ("ul2-tiny", ["<pad>", "[NLU]", "[NLG]", *(f"<extra_id_{n}>" for n in range(100))], "[S2S]"),
        ("bart-tiny", ["<mask>"], "<s>"),
        ("mbart-tiny", ["<mask>"], "<extra_id_99>"),
    ],
)
def test_a_tokenizer_without_a_needed_token_exits_2(cli, tmp_path, name, specials, missing):
    assert f"special token {missing}" in refusal(cli, tmp_path, name, corpus_with(tmp_path, *specials))


def test_bert_s_own_spellings_serve(cli, tmp_path):
    corpus = corpus_with(tmp_path, "[CLS]", "[SEP]", "[MASK]")
    shown = cli("data", "show", "bert-tiny", f"data.corpora.a.path={corpus}").out
    assert all(name in shown for name in ("[CLS]", "[SEP]", "[MASK]"))
