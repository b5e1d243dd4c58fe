"""Word2Vec: its batches by their statistics, and its losses against loops in NumPy."""

import collections

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llm
from llm.config.model import Execution
from llm.convert.job import word2vec_words
from llm.data import dataset
from llm.data.corpus import Corpus
from llm.tokenizer import training
from llm.tokenizer.huggingface import HuggingFace
from llm.training.build import build_objective
from llm.training.inputs import open_inputs
from tests.finetune.helpers import jsonl
from tests.helpers import random_params, stories, thorough

OPTIONS = Execution(dtype="float32", loss_chunk=50)


def opened(workspace, name, *overrides):
    settings = [f"data.corpora.big.path={workspace / 'big'}", "model.width=8", "data.seq_len=48"]
    return open_inputs(llm.load_recipe(name, [*settings, *overrides]))


def pairs(batch, window):
    """Each word's row and place, with its neighbours' places."""
    offsets = [n for n in range(-window, window + 1) if n]
    for row, place in np.ndindex(batch.targets.shape):
        if near := [
            place + n for n, on in zip(offsets, batch.extras["near"][row, :, place], strict=True) if on
        ]:
            yield row, place, near


@pytest.mark.parametrize(
    ("kind", "negatives"),
    [("skipgram", 3), ("cbow", "null"), thorough("skipgram", "null"), thorough("cbow", 3)],
)
def test_the_loss_is_the_paper_s(workspace, kind, negatives):
    inputs = opened(
        workspace, f"{kind}-tiny", f"objective={{negatives: {negatives}, window: 3, subsample: 0.02}}"
    )
    objective = build_objective(inputs.recipe, inputs.collator, OPTIONS)
    batch, params = objective.batch(inputs.dataset.rows(range(3))), random_params(objective._model.config)

    def expected(params):
        vectors, outputs = (params[name]["embedding"].astype(float) for name in ("embedding", "unembedding"))
        losses = []
        for row, place, near in pairs(batch, 3):
            word, others = batch.targets[row, [place]], batch.targets[row, near]
            given, predicted = (word, others) if kind == "skipgram" else (others, word)
            scores = outputs @ vectors[given].mean(0)
            for target in predicted:
                if negatives == "null":
                    losses.append(np.logaddexp.reduce(scores) - scores[target])
                else:
                    noise = np.logaddexp(0, scores[batch.extras["noise"][row]]).mean()
                    losses.append(np.logaddexp(0, -scores[target]) + negatives * noise)
        return np.mean(losses)

    def loss(params):
        (term,) = objective.loss({"backbone": params}, batch, None).terms.values()
        return term.total / term.weight

    value, gradients = jax.jit(jax.value_and_grad(loss))(params)
    assert value == pytest.approx(expected(params), rel=1e-5)
    direction = random_params(objective._model.config, 1)
    ends = [
        expected(jax.tree.map(lambda x, d, h=h: x + h * d.astype(float), params, direction))
        for h in (1e-4, -1e-4)
    ]
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, direction)))
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-4, rel=1e-3)


@pytest.mark.parametrize("apart", [True, False])
def test_a_window_is_even_has_a_uniform_reach_and_stays_in_its_document(workspace, apart):
    inputs = opened(workspace, "skipgram-tiny", "objective.subsample=null", f"data.mask_documents={apart}")
    rows, eos = inputs.dataset.rows(range(150)), inputs.tokenizer.eos
    batch, reaches, crossings = inputs.collator.batch(rows), collections.Counter(), 0
    for row, place, near in pairs(batch, 5):
        text, documents = (
            rows.ids[row][rows.ids[row] != eos],
            (rows.ids[row] == eos).cumsum()[rows.ids[row] != eos],
        )
        assert batch.targets[row, : len(text)].tolist() == text.tolist()
        reach = max(abs(n - place) for n in near)
        within = [n for n in range(len(text)) if 0 < abs(n - place) <= reach]
        assert near == [n for n in within if documents[n] == documents[place] or not apart]
        crossings += (documents[near] != documents[place]).any()
        reaches[reach] += len(near) == 2 * reach and (documents == documents[place]).sum() > 30
    assert bool(crossings) != apart and reaches.keys() == {1, 2, 3, 4, 5}
    shares = batch.extras["near"].sum((0, 2)) / batch.extras["near"][:, 5].sum()
    if not apart:
        assert shares[5:] == pytest.approx((1 - np.arange(5) / 5) * (46 - np.arange(5)) / 46, abs=0.03)


def test_subsampling_and_noise_follow_the_mixture_s_frequencies(workspace):
    small = f"data.corpora.small={{path: {workspace / 'small'}, weight: 3}}"
    inputs = opened(workspace, "cbow-tiny", "objective.subsample=0.01", small)
    rows, size = inputs.dataset.rows(range(4000)), inputs.tokenizer.vocab_size
    batch, seen = (
        inputs.collator.batch(rows),
        np.bincount(rows.ids[rows.ids != inputs.tokenizer.eos], minlength=size),
    )
    shares, often = seen / seen.sum(), seen > 2000
    kept = np.bincount(batch.targets[batch.tokens.segments > 0], minlength=size)
    chances = np.minimum(1, (np.sqrt(shares[often] / 0.01) + 1) * 0.01 / shares[often])
    assert chances.min() < 0.5 < chances.max()
    assert kept[often] / seen[often] == pytest.approx(chances, abs=0.04)
    noise = np.bincount(batch.extras["noise"].ravel(), minlength=size)
    assert noise / noise.sum() == pytest.approx(shares**0.75 / (shares**0.75).sum(), abs=0.004)
    assert not noise[list(inputs.tokenizer.special_tokens.values())].any()


def test_a_large_corpus_is_counted_from_all_over(workspace, monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_TOKENS", 10)
    corpus = Corpus(workspace / "big")
    ids = corpus.read_train(0, corpus.train_tokens)
    step = -(-len(ids) // 256)
    assert step > 20
    counts = np.bincount(ids[np.arange(len(ids)) % step < 10], minlength=corpus.manifest.vocab_size)
    assert dataset.token_frequencies(corpus) == pytest.approx(counts / counts.sum())


@given(
    st.text(st.characters(codec="utf-8", exclude_categories=["Cn", "Co"], max_codepoint=0x5000), min_size=1)
)
def test_a_word_vocabulary_knows_every_word_of_its_own_text(text):
    text = f"a {text} ΟΔΟΣ İx Don't 你好 हिन्दी"
    with pytest.raises(training.VocabularyTooLarge) as error:
        training.train_words([text], 10**6, 10**6)
    tokenizer = HuggingFace(training.train_words([text], error.value.most, 10**6).decode(), None, "")
    ids = tokenizer.encode(text).tolist()
    assert set(ids) == set(range(110, tokenizer.vocab_size))
    assert tokenizer.decode(ids).endswith(" don ' t 你 好 हिन्दी")


@given(st.lists(st.text(" \n\r\u2028a_<U+0>", max_size=3)))
def test_each_vector_gets_a_word_of_its_own_without_white_space(pieces):
    found = list(word2vec_words(pieces))
    assert " ".join(found).split() == found and len(set(found)) == len(pieces)


def test_from_text_to_vectors_whose_neighbours_are_of_one_kind(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = jsonl(tmp_path / "text.jsonl", [{"text": story + " <mask> Rare"} for story in stories(300, 0)])
    command = "tokenizer", "train", text, "--algorithm", "word", "--vocab-size", 130, "--out"
    assert "words.json" in cli(*command, "words.model", status=2).err
    cli(*command, "words.json", "--special-tokens", "text")
    cli("data", "prepare", text, "--tokenizer", "words.json", "--out", "corpus", "--special-tokens", "text")
    settings = "data.corpora.text.path=corpus", "train={steps: 300, batch_size: 4}", "model.width=16"
    cli("train", "skipgram-tiny", *settings, "objective={window: 1, subsample: null}", "--out", "run")
    cli("convert", "run", "--to", "native", "--out", "native")
    cli("convert", "native", "--to", "word2vec", "--out", "vectors.txt")

    header, *lines = (line.split(" ") for line in (tmp_path / "vectors.txt").read_text().splitlines())
    names, vectors = [line[0] for line in lines[110:]], np.array([line[1:] for line in lines[110:]], float)
    assert header == ["130", "16"] and names[:2] == ["the", "."] and "rare" in names
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    kinds = "sees follows paints remembers builds", "cat river teacher engine garden window sailor mountain"
    verbs, nouns = (vectors[[names.index(word) for word in kind.split()]] for kind in kinds)
    assert min((verbs @ verbs.T).min(), (nouns @ nouns.T).min()) > (verbs @ nouns.T).max()

    assert "exists" in cli("convert", "run", "--to", "word2vec", "--out", "vectors.txt", status=2).err
    labelled = "--task", "classify", "--train", text, "--out", "tuned"
    for name, *flags in (["generate"], ["convert", "--to", "hf", "--out", "hf"], ["finetune", *labelled]):
        assert "--to word2vec" in cli(name, "run", *flags, status=2).err
    started = cli("train", "lstm-tiny", *settings, "init_from=run", "--until", 1, "--out", "lstm").err
    assert "backbone: embedding" in started
