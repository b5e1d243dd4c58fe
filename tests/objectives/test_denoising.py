import collections
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from llm import UserError
from llm.data.rows import PADDING, Rows
from tests.data import brevity
from tests.objectives import texts
from tests.objectives.texts import (
    BOS,
    EOS,
    MASK,
    MORE,
    PAD,
    SENTINELS,
    SPECIAL,
    STOP,
    TEXT,
    collator_of,
    denoiser,
)

LONG = "data.seq_len=512 "


def examples(name, options, count, **kinds):
    """Each row's text, source and target, without padding."""
    collator = collator_of(name, options)
    batch = collator.batch(rows := texts.text(collator, count, **kinds))
    for row, source, target, weights in zip(
        rows.ids, batch.source.ids, batch.targets, batch.weights["target_token"], strict=True
    ):
        yield row[row != PADDING], source[source != PAD], target[weights > 0]


def infilled(row, source, units=None):
    """How many units each mask stands for, in a source that is in order."""
    before = np.cumsum([0, *(np.ones(len(row), int) if units is None else units)])
    places = [-1, *np.where(source == MASK, -1, source // 3)[(source < TEXT) | (source == MASK)], len(row)]
    masks = [n for n in range(1, len(places) - 1) if places[n] < 0]
    return [before[places[n + 1]] - before[places[n - 1] + 1] for n in masks]


def test_t5_makes_512_and_114_from_568():
    collator = collator_of("t5", LONG)
    assert (collator.shape.stride, collator.lengths) == (568, (512, 114))
    _, sources, targets = map(np.array, zip(*examples("t5", LONG, 1000), strict=True))
    assert (sources.shape, targets.shape) == ((1000, 512), (1000, 114))
    for side in (sources, targets):
        assert (side[side >= TEXT].reshape(1000, -1) == [*SENTINELS[:28], EOS]).all()
    assert (sources[:, 0] < TEXT).all()
    # Every way to cut 85 tokens into 28 spans is as likely as another.
    law = [math.comb(84 - n, 26) / math.comb(84, 27) for n in range(1, 9)]
    assert texts.shares(texts.runs(targets < TEXT), 1, 8) == approx(law, abs=0.007)


def test_t5_fills_its_sources_whatever_the_documents():
    """They have no segments, so padding would be seen."""
    assert {len(source) for _, source, _ in examples("t5", LONG, 300, ends=0.02)} == {512}


def test_ul2_mixes_seven_tagged_denoisers():
    found, suffixes = collections.Counter(), []
    for row, source, target in examples("ul2", LONG, 3500):
        corrupted, spans = (target < TEXT).sum(), np.isin(target, SENTINELS).sum()
        if spans:
            found[source[0], corrupted, spans] += 1
        else:
            found[source[0]] += 1
            suffixes.append(corrupted / len(row))
    tags = {"[NLU]": [(3, 0.15), (8, 0.15)], "[NLG]": [(3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5)]}
    expected = {
        (SPECIAL[tag], round(len(row) * rate), round(round(len(row) * rate) / span)): 500
        for tag, noises in tags.items()
        for span, rate in noises
    }
    assert found == approx(expected | {SPECIAL["[S2S]"]: 500}, abs=65)
    assert np.mean(suffixes) == approx(0.25, abs=0.02)


@pytest.mark.parametrize(("name", "rate", "mean"), [("bart", 0.3, 3), ("mbart", 0.35, 3.5)])
def test_infilled_spans_are_poisson(name, rate, mean):
    lengths, total = [], 0
    for row, source, _ in examples(name, LONG + "objective.denoisers.infill.shuffle_sentences=false", 500):
        units = (row % 3 != MORE) | (np.arange(len(row)) == 0) | (name == "bart")
        lengths, total = lengths + infilled(row, source, units), total + units.sum()
    assert sum(lengths) / total == approx(rate, abs=0.002)
    assert np.mean(lengths) == approx(mean, abs=0.05)
    poisson = [mean**n / math.factorial(n) / math.exp(mean) for n in range(9)]
    assert texts.shares(lengths, 0, 8) == approx(poisson, abs=0.008)


@pytest.mark.parametrize("kind", ["infill", "mask", "delete"])
@pytest.mark.parametrize("rate", [0.3, 0.9])
def test_the_rate_holds_all_along_a_row(kind, rate):
    rows = list(examples("bart", LONG + denoiser(kind, rate=rate), 100))
    gone = np.array([~np.isin(row, source) for row, source, _ in rows])
    assert [gone[:, :255].mean(), gone[:, 255:].mean()] == approx([rate, rate], abs=0.015)
    for (row, source, _), missing in zip(rows, gone, strict=True):
        if kind != "infill":
            expected = np.where(missing, MASK, row) if kind == "mask" else row[~missing]
            assert source.tolist() == [BOS, *expected, EOS]


@pytest.mark.parametrize(("name", "options"), [("mbart", ""), ("mass", ""), ("bart", "data.target_len=600")])
def test_short_documents_lose_nothing_if_there_is_room(name, options):
    for row, source, target in examples(name, LONG + options, 50, ends=0.04):
        assert np.isin(row, [*source, *target]).all()


def test_sentences_are_shuffled_whole():
    rising = []
    for row, source, _ in examples("bart", LONG + "objective.denoisers.infill.rate=0", 200):
        sentences = np.split(row, np.flatnonzero(row[:-1] % 3 == STOP) + 1)
        order = np.argsort([source.tolist().index(sentence[0]) for sentence in sentences])
        assert source.tolist() == [BOS, *np.concatenate([sentences[n] for n in order]), EOS]
        rising += list(np.diff(order) > 0)
    assert np.mean(rising) == approx(0.5, abs=0.02)


def test_a_rotation_starts_anywhere():
    firsts = []
    for row, source, _ in examples("bart", "data.seq_len=12 " + denoiser("mask", rate=0, rotate=True), 3000):
        firsts.append(source[1] // 3)
        assert source.tolist() == [BOS, *np.roll(row, -firsts[-1]), EOS]
    assert texts.shares(firsts, 0, 9) == approx([0.1] * 10, abs=0.02)


def test_mass_hides_one_half():
    fates, firsts = [], []
    for row, source, target in examples("mass", "data.seq_len=41", 2000):
        firsts.append(first := target[0] // 3)
        inside = slice(first, first + 20)
        assert target.tolist() == row[inside].tolist()
        assert np.delete(source, inside).tolist() == [*np.delete(row, inside), EOS]
        fates += np.select([source[inside] == MASK, source[inside] != target], [0, 1], 2).tolist()
    assert texts.shares(fates, 0, 2) == approx([0.8, 0.1, 0.1], abs=0.007)
    assert texts.shares(firsts, 0, 20) == approx([1 / 21] * 21, abs=0.015)


def test_mbart_tags_both_sides_with_their_languages():
    collator = collator_of("mbart", "data.seq_len=8 data.languages=[en,de,fr]", paired=True)
    batch = texts.sound_batch(collator, texts.pairs(collator, 2, 1, 1, 3))
    french, german = SENTINELS[97], SPECIAL["de"]  # the tokenizer has a tag only for German
    assert batch.source.ids.tolist() == [[0, 3, EOS, french, 15, EOS, french, PAD]]
    assert batch.tokens.ids.tolist() == [[german, 9, german, 21, 24, 27, PAD, PAD]]
    assert batch.targets[batch.weights["target_token"] > 0].tolist() == [9, EOS, 21, 24, 27, EOS]


def test_a_sentinel_that_tags_a_language_marks_no_span():
    options = "data.seq_len=395 objective.framing=language objective.denoisers.spans.rate=0.5"
    assert collator_of("t5", f"{options} data.languages=[en]")
    with pytest.raises(UserError, match="98 spans in a sample, but the tokenizer has only 97"):
        collator_of("t5", f"{options} data.languages=[en,fr,es]")


def rebuilt(kind, source, target, places, corrupted):
    """The text, given both sides without their framing."""
    if kind == "spans":
        marks = [i for i in source if i in SENTINELS]
        assert marks == SENTINELS[: len(marks)] == [i for i in target if i in SENTINELS]
        _, *spans = texts.split([MASK if i in SENTINELS else i for i in target], MASK)
        assert all(span and max(span) < TEXT for span in spans)
        assert corrupted == [i for span in spans for i in span]
        return [j for i in source for j in (spans[marks.index(i)] if i in marks else [i])]
    if kind == "prefix":
        assert corrupted == [i for i in target if i < TEXT]
        return source + target
    if kind == "fragment":
        assert corrupted == target and all(i < TEXT for i in target)
        hidden = dict(zip(places, target, strict=True))
        return [hidden.get(place, i) for place, i in enumerate(source)]
    assert sorted([i for i in source if i != MASK] + corrupted) == sorted(target)
    assert [i for i in source if i >= TEXT and i != MASK] == [i for i in target if i >= TEXT]
    assert all(i < TEXT for i in corrupted)
    return target


@pytest.mark.parametrize("kind", ["spans", "prefix", "fragment", "infill", "mask", "delete"])
@brevity.examples(20, 80)
@given(
    rate=texts.RATES,
    framing=st.sampled_from(["plain", "bos", "language"]),
    tagged=st.booleans(),
    documents=st.booleans(),
    data=st.data(),
)
def test_both_sides_of_awkward_rows_rebuild_the_text(kind, rate, framing, tagged, documents, data):
    options = {"rate": st.just(rate), "tag": st.just("de" if tagged else "null")}
    if kind in ("spans", "infill"):
        options["mean_span"] = st.sampled_from([3, 1, 64])
    if kind in ("infill", "mask", "delete"):
        options |= dict.fromkeys(["whole_words", "shuffle_sentences", "rotate"], st.booleans())
    noise = denoiser(kind, **data.draw(st.fixed_dictionaries(options)))
    noise += "model.decoder.positions=rotary"  # for targets that are longer than their sources
    collator, rows = data.draw(
        texts.awkward("bart", f"{noise} objective.framing={framing} data.mask_documents={documents}")
    )
    batch, bos = texts.sound_batch(collator, rows), [BOS] * (framing == "bos")
    opening, closing = bos + [SPECIAL["de"]] * tagged, [EOS] + SENTINELS[99:] * (framing == "language")
    start, end = {"plain": PAD, "bos": EOS, "language": SENTINELS[99]}[framing], [EOS] * (kind != "fragment")
    sources = batch.source.ids != PAD if batch.source.segments is None else batch.source.segments
    targets = batch.weights["target_token"] * (1 if batch.tokens.segments is None else batch.tokens.segments)
    for n, row in enumerate(rows.ids):
        assert set(targets[n].tolist()) - {0} <= set(sources[n].tolist())
        found = []
        for segment in range(1, sources[n].max() + 1):
            ours, theirs = sources[n] == segment, targets[n] == segment
            source, target = batch.source.ids[n, ours].tolist(), batch.targets[n, theirs].tolist()
            assert batch.source.positions[n, ours].tolist() == list(range(len(source)))
            assert batch.tokens.ids[n, theirs].tolist() == [start, *target][:-1]
            inner = source[len(opening) : -len(closing)], target[len(bos) : len(target) - len(end)]
            assert source == opening + inner[0] + closing
            assert target == bos + inner[1] + end or (kind == "fragment" and not target)
            places = batch.tokens.positions[n, theirs][len(bos) :] - len(bos)
            corrupted = batch.targets[n, theirs & (batch.extras["corrupted"][n] > 0)].tolist()
            found += [*rebuilt(kind, *inner, places, corrupted), EOS]
        row = row[row != PADDING].tolist()
        assert found and found[:-1] == row[: len(found) - 1]
        if len(found) - 1 < len(row) - (documents and row[-1] == EOS):
            # Only the framing of further documents, or special tokens that part spans, can overfill a row.
            assert EOS in row if documents and kind != "spans" else kind == "spans" and max(row) >= TEXT
            frame = len(opening + closing)
            whole = len(found) + sources[n].max() * (frame - 1)
            used = np.count_nonzero(sources[n]) if kind in ("spans", "prefix") else whole
            assert (
                min(collator.lengths[0] - used, collator.lengths[1] - np.count_nonzero(targets[n]))
                <= frame + 1
            )


@pytest.mark.parametrize("name", ["ul2", "mass", "xlm"])
def test_pairs_and_text_share_a_batch(name):
    collator = collator_of(name, "data.seq_len=21", paired=True)
    parts = texts.text(collator, 8, ends=0.1), texts.pairs(collator, 2, 3, 4, 1)
    rows = Rows(*(np.concatenate(both) for both in zip(*(part[:4] for part in parts), strict=True)))
    assert (texts.sound_batch(collator, rows).targets[-1] == collator.batch(parts[1]).targets).all()
