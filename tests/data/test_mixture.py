"""Mixtures over time against a plain reference, and what they cost with many corpora."""

import collections
import math
import pickle
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.config.data import CorpusConfig, DataConfig
from llm.data.mixture import MixtureSchedule, MixtureStages, mixture_weights
from tests.data.brevity import examples

SEQ_LEN = 4
SIZES = {name: 7 ** (n + 1) for n, name in enumerate("abcdefg")}
# The long ones make integers of over 64 bits.
WEIGHTS = st.sampled_from([0, 0, 1, 1, 2, 0.3, 60, 1e-7, 0.12345678901234568, 3.3333333333333335e-05])
SCHEDULES = st.dictionaries(st.integers(1, 200), WEIGHTS, max_size=3).map(lambda each: sorted(each.items()))
CORPORA = st.dictionaries(
    st.sampled_from(list(SIZES)), st.builds(CorpusConfig, weight=WEIGHTS, schedule=SCHEDULES), min_size=1
)


def always_weighted(corpora):
    return all(any(entry.weight_after(tokens) for entry in corpora.values()) for tokens in range(201))


CONFIGS = st.builds(
    DataConfig,
    seq_len=st.just(SEQ_LEN),
    corpora=CORPORA.filter(always_weighted),
    temperature=st.sampled_from([None, None, 3.0]),
)


def shares_at(config, row):
    given = mixture_weights(config, SIZES, row * SEQ_LEN)
    exact = {name: Fraction(str(weight)) for name, weight in sorted(given.items()) if weight}
    return {name: weight / sum(exact.values()) for name, weight in exact.items()}


def dealt(shares, rows):
    """How many of the first `rows` each corpus gets."""
    if len(shares) == 1:
        return collections.Counter(dict.fromkeys(shares, rows))
    items = list(shares.items())
    left, right = dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])
    to_left = math.floor(rows * sum(left.values()) / sum(shares.values()) + Fraction(1, 2))
    return dealt(left, to_left) + dealt(right, rows - to_left)


@examples(25, 60)
@given(
    st.lists(
        st.tuples(CONFIGS, st.booleans(), st.integers(1, 25), st.integers(0, 9)), min_size=1, max_size=4
    ),
    st.randoms(use_true_random=False),
)
def test_every_row_is_that_of_a_dealer_who_goes_one_row_at_a_time(starts, random):
    mixture, expected, drawn, totals = MixtureSchedule(), [], collections.Counter(), collections.Counter()
    shares, age, config = None, 0, None

    def deal(wanted):
        nonlocal shares, age
        if wanted != shares:
            shares, age = wanted, 0
        (name,) = dealt(shares, age + 1) - dealt(shares, age)
        age += 1
        drawn[name] += 1
        return name, drawn[name] - 1

    for new, unchanged, rows, skipped in starts:
        config = config if config and unchanged else new
        first, end = len(expected), len(expected) + rows
        mixture = mixture.extended(first, config, SIZES)
        for row in range(first, end):
            expected.append(deal(shares_at(config, row)))
            totals.update(shares)
        if shares_at(config, end) != shares:  # a mixture that was to begin at a restart ends the one before
            shares, age = shares_at(config, end), 0
        if skipped:
            mixture, kept = mixture.with_skip(end, end + skipped), shares
            for row in range(end, end + skipped):
                deal(shares_at(config, row))
            shares, age = kept, 0

    rows = len(expected)
    for copy in (pickle.loads(pickle.dumps(mixture)), mixture):
        order = random.sample(range(rows), rows)
        assert [copy[row] for row in order] == [expected[row] for row in order]
        assert copy.drawn(rows) == drawn
    exact = {name: float(total / rows) for name, total in totals.items()}
    assert {name: float(share) for name, share in mixture.shares(rows).items()} == exact


@examples(25, 60)
@given(CONFIGS, st.sampled_from([0, 1, 1000, 10**9, 10**15, 2**61]))
def test_a_stage_s_counts_and_shares_are_exact(config, rows):
    stages = MixtureStages(config, SIZES)
    assert stages.starts == sorted({math.ceil(turn / SEQ_LEN) for turn in config.stage_tokens})
    shares = [shares_at(config, row) for row in stages.starts]
    for stage, each in enumerate(shares):
        assert stages.counts(stage, rows).tolist() == [dealt(each, rows)[name] for name in stages.names]
    columns = {name: [each.get(name, 0) for each in shares] for name in set().union(*shares)}
    assert stages.mean_shares() == {name: float(sum(x) / len(x)) for name, x in columns.items()}
    assert stages.largest_shares() == {name: float(max(x)) for name, x in columns.items()}


@examples(25, 60)
@given(CONFIGS, CONFIGS)
def test_two_recipes_differ_where_their_shares_first_do(one, other):
    rows = (row for row in range(51) if shares_at(one, row) != shares_at(other, row))
    assert MixtureStages(one, SIZES).first_difference(MixtureStages(other, SIZES)) == next(rows, None)
    assert MixtureStages(one, SIZES).first_difference(MixtureStages(one, SIZES)) is None


@examples(25, 60)
@given(CORPORA)
def test_a_recipe_is_refused_just_if_at_some_time_nothing_has_a_weight(corpora):
    if always_weighted(corpora):
        assert DataConfig(seq_len=SEQ_LEN, corpora=corpora).corpora == corpora
    else:
        with pytest.raises(ValueError, match="every weight is 0"):
            DataConfig(seq_len=SEQ_LEN, corpora=corpora)


def scheduled(count):
    """Corpus `n` changes its weight at row `10 * (n + 1)`."""
    corpora = {f"c{n}": {"schedule": [[10 * SEQ_LEN * (n + 1), 2 + n % 5]]} for n in range(count)}
    return DataConfig(seq_len=SEQ_LEN, corpora=corpora)


@pytest.fixture
def stages_made(monkeypatch):
    """Each takes time in proportion to the corpora."""
    made, make = [], MixtureStages._weights_in
    monkeypatch.setattr(
        MixtureStages, "_weights_in", lambda self, stage: made.append(stage) or make(self, stage)
    )
    return made


def test_opening_makes_only_the_first_stage_and_a_restart_none(stages_made):
    config = scheduled(300)
    mixture = MixtureSchedule().extended(0, config, {})
    assert mixture[0][1] == 0 and len(mixture.changes()) == 300
    assert sum(mixture.shares(4000).values()) == pytest.approx(1)
    assert mixture.extended(1500, scheduled(300), {}) is mixture
    assert stages_made == [0]


def test_resuming_counts_each_past_stage_once_and_memory_stays_linear(stages_made):
    sizes = []
    for count in (40, 400):
        stages_made.clear()
        mixture = MixtureSchedule().extended(0, scheduled(count), {})
        for row in range(5 * count, 10 * count, 10):
            mixture[row + 300], mixture[row]  # as the data loader does
        assert len(stages_made) < 5 * count
        sizes.append(len(pickle.dumps(mixture)))
    assert sizes[1] < 12 * sizes[0]
