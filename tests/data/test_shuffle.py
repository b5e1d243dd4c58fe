import collections
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llm.data.mixture import Mixture
from llm.data.shuffle import Shuffle, permute
from tests.data.brevity import examples


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 17, 1000, 65_537])
def test_permute_is_a_permutation(size):
    assert sorted(permute(n, size, 0) for n in range(size)) == list(range(size))


@pytest.mark.parametrize("size", [2, 3, 7])
def test_small_permutations_are_unbiased(size):
    counts = collections.Counter((n, permute(n, size, key)) for key in range(3000) for n in range(size))
    expected = 3000 / size
    assert all(
        abs(counts[n, m] - expected) < 4 * math.sqrt(expected) for n in range(size) for m in range(size)
    )


@given(
    rows=st.integers(1, 400), block=st.integers(1, 20), window=st.integers(1, 6), epoch=st.integers(0, 10**9)
)
def test_each_epoch_has_each_row_once(rows, block, window, epoch):
    order = Shuffle(rows, block, 0, "web", window)
    assert sorted(order[epoch * rows + n] for n in range(rows)) == list(range(rows))


def test_seeds_epochs_and_corpora_get_unrelated_orders():
    keys = [(0, 0, "a"), (0, 1, "a"), (1, 0, "a"), (0, 0, "b")]
    orders = [
        [Shuffle(2000, 8, seed, name)[epoch * 2000 + n] for n in range(2000)] for seed, epoch, name in keys
    ]
    assert np.abs(np.corrcoef([range(2000), *orders]) - np.eye(5)).max() < 0.1


def test_a_window_reads_few_blocks_from_all_over_and_mixes_them():
    blocks = [Shuffle(64 * 1000, 64, 0, "web", 50)[n] // 64 for n in range(64 * 50)]
    assert len(set(blocks)) == 50
    assert max(blocks) - min(blocks) > 800
    assert len(set(blocks[:50])) > 25


def test_the_order_is_part_of_the_format():
    """Stored runs resume by these numbers. If this fails, the change is wrong, not the test."""
    assert [Shuffle(10**9 + 7, 128, 5, "web")[n] for n in (0, 1, 10**6, 10**9 + 6, 10**12)] == [
        631643217,
        481828360,
        856517494,
        522345332,
        794259246,
    ]
    assert (
        "".join(Mixture({"c": 3, "a": 60, "b": 22.5})[n][0] for n in range(24)) == "abaaabaabaabaaacaabaabaa"
    )


WEIGHTS = st.lists(st.one_of(st.floats(1e-4, 100), st.just(0.0)), min_size=1, max_size=8).filter(any)


@examples(15, 60)
@given(weights=WEIGHTS)
@example(weights=[1e-4, 0.3, 0.2, 0.1, 0.1, 0.1, 0.1, 0.0999])
def test_every_corpus_stays_near_its_share_and_is_drawn_in_order(weights):
    mixture, counts = (
        Mixture({str(n): weight for n, weight in enumerate(weights)}),
        np.zeros(len(weights), int),
    )
    shares = np.array(weights) / sum(weights)
    for row in range(25_000 if 1e-4 in weights else 1000):
        name, draw = mixture[row]
        assert draw == counts[int(name)]
        counts[int(name)] += 1
        assert np.abs(counts - (row + 1) * shares).max() <= 1.5 + 1e-9
    assert not counts[shares == 0].any()


@given(weights=WEIGHTS, row=st.integers(10**11, 10**15))
def test_shares_do_not_drift(weights, row):
    name, draw = Mixture({str(n): weight for n, weight in enumerate(weights)})[row]
    exact = [Fraction(str(weight)) for weight in weights]
    assert abs(draw - row * exact[int(name)] / sum(exact)) <= 1.5


def test_only_the_ratios_of_weights_matter():
    first, second = Mixture({"a": 0.1, "b": 0.2, "c": 0.7}), Mixture({"c": 70, "b": 20, "a": 10, "d": 0})
    assert [first[n] for n in range(200)] == [second[n] for n in range(200)]
