"""Objectives that hide tokens by the order of attention alone: XLNet's, and the prefix language model."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from llm.data.rows import PADDING
from tests.data.brevity import examples
from tests.objectives import texts
from tests.objectives.texts import CLS, ELSEWHERE, EOS, PAD, SEP, TEXT, collator_of, picks, text


def test_xlnet_predicts_a_sixth_in_a_random_order_both_ways():
    collator = collator_of("xlnet", "data.seq_len=1024")
    batch = collator.batch(text(collator, 1000))
    picked, ids, ranks = (x.reshape(-1, 512) for x in (*picks(batch), batch.tokens.ranks))
    assert picked.sum(1).mean() == approx(85, abs=1.5)
    assert np.mean(ids[:, 1] < ids[:, 0]) == approx(0.5, abs=0.04)
    assert np.mean(ids[:, -3] // 3 >= ELSEWHERE) == approx(0.5, abs=0.04)
    neighbours = picked[:, 1:] & picked[:, :-1]
    assert np.mean(np.diff(ranks)[neighbours] > 0) == approx(0.5, abs=0.01)


@examples(30, 60)
@given(parts=st.integers(1, 3), rate=texts.RATES, words=st.booleans(), data=st.data())
def test_awkward_rows_for_xlnet(parts, rate, words, data):
    options = f"objective.parts={parts} objective.memory={parts * 7 - 7} objective.mask_rate={rate}"
    lengths = st.integers(10, 35).map(lambda part: part * parts)
    collator, rows = data.draw(texts.awkward("xlnet", f"{options} objective.whole_words={words}", lengths))
    batch = texts.sound_batch(collator, rows)
    (picked, ids), tokens, half = picks(batch), batch.tokens, collator.part // 2
    assert (ids == tokens.ids).all() and (ids[picked] < TEXT).all()
    assert (tokens.segments == (ids != PAD)).all()
    for n, part in np.ndindex(len(ids), parts):
        at = n, slice(part * collator.part, (part + 1) * collator.part)
        (first, second, last), ranks = texts.split(ids[at], SEP), tokens.ranks[at]
        step = tokens.positions[n, 1]
        row = np.where(rows.ids[n] == PADDING, PAD, rows.ids[n])[::step][part * half :].tolist()
        assert first == row[: len(first)] and len(first) > half and last == [CLS]
        assert second == row[len(first) :][: len(second)] or set(second) <= set(rows.others[n].tolist())
        assert second and tokens.types[at].tolist() == [0] * (len(first) + 1) + [1] * (len(second) + 1) + [2]
        assert (tokens.positions[at] == step * (part * half + np.arange(collator.part))).all()
        assert picked[at].any() == (ids[at] < TEXT).any()
        assert len(set(ranks[picked[at]])) == picked[at].sum()
        assert ranks[:half].max() < ranks[half:].min()


def test_a_prefix_ends_anywhere():
    collator = collator_of("gpt", "objective.kind=prefix")
    predicted = collator.batch(text(collator, 4000)).weights["next_token"].mean(1)
    assert np.quantile(predicted, [0.1, 0.5, 0.9]) == approx([0.1, 0.5, 0.9], abs=0.03)


@examples(30, 60)
@given(documents=st.booleans(), data=st.data())
def test_awkward_rows_for_a_prefix(documents, data):
    options = f"objective.kind=prefix data.mask_documents={documents}"
    collator, rows = data.draw(texts.awkward("gpt", options, st.integers(1, 40)))
    batch = texts.sound_batch(collator, rows)
    predicted, following = batch.weights["next_token"] > 0, rows.ids[:, 1:]
    assert (batch.targets == following)[predicted].all()
    # A token is either in a prefix or predicted. The one that opens a document is the last one's target.
    given = (np.roll(batch.tokens.ranks, -1, axis=1) == 0) & ~((following == EOS) & documents)
    given[:, -1] = False
    assert (predicted == (~given & (following != PADDING))).all()
