import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from llm.data.noise import Vocabulary
from llm.data.rows import PADDING
from llm.tokenizer import load_tokenizer
from tests.data.brevity import examples
from tests.objectives import texts
from tests.objectives.texts import (
    CLS,
    ELSEWHERE,
    EOS,
    MASK,
    MORE,
    PAD,
    SEP,
    STOP,
    TEXT,
    collator_of,
    picks,
    text,
)

ONE_PART = " objective.parts=1 objective.memory=0"


@pytest.mark.parametrize(
    ("name", "fates"),
    [(name, (0.8, 0.1, 0.1)) for name in ("bert", "roberta", "albert", "xlm")]
    + [("electra", (0.85, 0, 0.15))],
)
def test_rates_are_the_papers(name, fates):
    collator = collator_of(name, "data.seq_len=512")
    batch = collator.batch(text(collator, 400, ends=0.01))
    picked, ids = picks(batch)
    shown, hidden = batch.tokens.ids[picked], ids[picked]
    assert picked.sum() / (ids < TEXT).sum() == approx(0.15, abs=0.002)
    swapped = (shown != MASK) & (shown != hidden)
    assert [np.mean(x) for x in (shown == MASK, swapped, shown == hidden)] == approx(fates, abs=0.007)
    # Neither end of a row is favoured, nor either end of the vocabulary.
    assert picked[:, 50:250].mean() == approx(picked[:, 250:450].mean(), abs=0.007)
    if fates[1]:
        assert shown[swapped].max() < TEXT
        assert np.quantile(shown[swapped] / TEXT, [0.1, 0.5, 0.9]) == approx([0.1, 0.5, 0.9], abs=0.03)


@pytest.mark.parametrize(("name", "longest"), [("albert", 3), ("xlnet", 5)])
def test_a_span_of_n_words_has_a_chance_in_proportion_to_1_over_n(name, longest):
    # At so low a rate, spans seldom touch.
    collator = collator_of(name, "data.seq_len=1024 objective.mask_rate=0.02" + ONE_PART * (name == "xlnet"))
    picked, ids = picks(collator.batch(text(collator, 1500)))
    words = texts.runs(row[word] for row, word in zip(picked, ids % 3 != MORE, strict=True))
    chances = 1 / np.arange(1, longest + 1)
    assert texts.shares(words, 1, longest) == approx(chances / chances.sum(), abs=0.02)


@pytest.mark.parametrize("name", ["albert", "xlnet"])
@pytest.mark.parametrize(("length", "more"), [(32, 0.7), (128, 0.3)])
def test_words_are_picked_whole(name, length, more):
    collator = collator_of(name, f"data.seq_len={length}")
    rows = text(collator, 300, more=more)
    picked, ids = picks(collator.batch(rows))
    # XLNet reads some rows backwards.
    left, right = np.sort([ids[:, :-1], ids[:, 1:]], axis=0)
    joined = (right < TEXT) & (right // 3 == left // 3 + 1) & (right % 3 == MORE) & (left % 3 != STOP)
    ordinary = np.array([texts.runs([row]).max(initial=0) < 15 for row in joined])  # longer words are cut
    assert (joined & picked[:, 1:]).sum() > 300
    assert not (joined & (picked[:, :-1] != picked[:, 1:]))[ordinary].any()


@pytest.mark.parametrize("name", ["bert", "albert"])
def test_sentence_labels_are_even_and_true(name):
    collator = collator_of(name, "data.seq_len=256")
    batch = collator.batch(rows := text(collator, 2000))
    labels = batch.extras["sentence"]
    assert labels.mean() == approx(0.5, abs=0.03)
    for ids, types, label, row in zip(picks(batch)[1], batch.tokens.types, labels, rows.ids, strict=True):
        first, second, rest = texts.split(ids[1:], SEP)
        assert ids[0] == CLS and set(rest) <= {PAD}
        assert types[: len(ids) - len(rest)].tolist() == [0] * (len(first) + 2) + [1] * (len(second) + 1)
        assert all((np.diff(np.array(half) // 3) == 1).all() for half in (first, second))
        assert (second[0] // 3 == first[-1] // 3 + 1) == (label == 0)
        if name == "bert":
            assert first == row[: len(first)].tolist() and first[-1] % 3 == STOP and not rest
            assert (second[0] // 3 >= ELSEWHERE) == label
        else:
            assert (first[0] // 3 == second[-1] // 3 + 1) == label
            # Both are whole sentences, or the edges would tell the order.
            assert all(half[-1] % 3 == row[half[0] // 3 - 1] % 3 == STOP for half in (first, second))


def test_translation_pairs_restart_positions_and_mark_languages():
    collator = collator_of("xlm", "data.seq_len=20 objective.mask_rate=0.9", paired=True)
    batch = texts.sound_batch(collator, texts.pairs(collator, 2, 3, 1, 2))
    tokens, (picked, ids) = batch.tokens, picks(batch)
    sides = [[0, 3], [9, 12, 15], [21], [27, 30]]
    assert ids[0].tolist() == [i for side in sides for i in (CLS, *side, SEP)] + [PAD] * 4
    assert tokens.positions[0, :16].tolist() == [*range(4), *range(5), *range(3), *range(4)]
    assert tokens.types[0, :16].tolist() == [2] * 4 + [1] * 5 + [2] * 3 + [1] * 4
    assert tokens.segments[0].tolist() == [1] * 9 + [2] * 7 + [0] * 4
    assert picked.sum() == 7


@examples(60, 200)
@given(
    name=st.sampled_from(["roberta", "electra", "bert", "albert"]),
    rate=texts.RATES,
    words=st.booleans(),
    span=st.sampled_from([1, 3, 32]),
    documents=st.booleans(),
    data=st.data(),
)
def test_awkward_rows(name, rate, words, span, documents, data):
    single = name in ("roberta", "electra")
    options = f"objective.mask_rate={rate} objective.whole_words={words} objective.longest_span={span}"
    collator, rows = data.draw(texts.awkward(name, f"{options} data.mask_documents={documents and single}"))
    batch = texts.sound_batch(collator, rows)
    picked, ids = picks(batch)
    assert (ids[picked] < TEXT).all()
    assert ((batch.tokens.ids < TEXT) | (batch.tokens.ids == MASK))[picked].all()
    ordinary = (ids < TEXT).sum(1)
    assert (picked.any(1) == (ordinary > 0)).all()
    if span == 1 and not words:
        assert (abs(picked.sum(1) - np.maximum(ordinary > 0, rate * ordinary)) <= 0.5).all()
    if name == "electra":
        assert (batch.weights["replaced"] == (ids != PAD)).all()
    for n, row in enumerate(rows.ids):
        real, row = ids[n][ids[n] != PAD].tolist(), np.where(row == EOS, SEP, row)[row != PADDING].tolist()
        if single:
            assert real == [CLS, *row, SEP]
        else:
            # A token that was masked but is no target would still be a mask here.
            assert set(real) <= {CLS, SEP, *row, *rows.others[n].tolist()}
        if single and documents:
            numbers = np.cumsum([1, *np.equal(real[:-1], SEP)])
            assert batch.tokens.segments[n].tolist() == [*numbers, *[0] * (len(ids[n]) - len(real))]
            places = np.arange(len(real)) - np.searchsorted(numbers, numbers)
            assert (batch.tokens.positions[n, : len(real)] == places).all()


@pytest.mark.parametrize(
    ("method", "pieces"),
    [
        ("word_starts", ["The", " sailor", ",", " naïve", ",", " sees", " 314", " gardens", "."]),
        ("sentence_starts", ["It is 3.14, etc., you see...", " Is it?!", ' "Yes."', " The end."]),
    ],
)
def test_where_words_and_sentences_start(workspace, method, pieces):
    for tokenizer in (load_tokenizer("bytes"), load_tokenizer(str(workspace / "tokenizer.model"))):
        ids = tokenizer.encode("".join(pieces))
        cuts = np.flatnonzero(getattr(Vocabulary(tokenizer), method)(ids[None])[0, 1:]) + 1
        found = [tokenizer.decode(part.tolist()) for part in np.split(ids, cuts)]
        assert [piece.strip(' "') for piece in found] == [piece.strip(' "') for piece in pieces]
