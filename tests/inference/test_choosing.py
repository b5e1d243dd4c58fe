"""The choice of tokens, against plain versions. The model is a table of what follows each token."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llm import UserError
from llm.inference import decode, steps
from llm.inference.batching import bucket_size, group_by_length
from llm.inference.decode import Hypothesis, ScoredToken
from llm.inference.sampling import SamplingParams
from llm.model.kv_cache import KVCache
from tests.helpers import mesh

PIECES = ["", "a", "b", "ab", "ba", "c"]  # 0 ends the text


@pytest.fixture(autouse=True, scope="module")
def on_a_mesh():
    with jax.set_mesh(mesh()):
        yield


def detokenize(before, ids):
    return "".join(PIECES[i] for i in ids)


def hypothesis(sampling):
    return Hypothesis(sampling, detokenize, {0}, (), sampling.max_tokens)


def chain(table, rows, length):
    def decode_step(state, ids):
        return steps.DecodeState(table[ids], KVCache((), np.zeros((rows, length)), 0), None, None)

    return decode_step, decode_step(None, np.ones(rows, int))


def drawn(table, rows, **options):
    sampling = SamplingParams(**options)
    table = np.broadcast_to(np.float32(table), (6, 6))
    return decode.sample(*chain(table, rows, 8), [hypothesis(sampling)] * rows, range(rows), sampling, None)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 0.5}, [1, 4, 9, 16, 25, 25]),
        ({"top_k": 3}, [0, 0, 0, 4, 5, 5]),
        ({"top_p": 0.75}, [0, 0, 3, 4, 5, 5]),
        ({"top_p": 0.75, "temperature": 0.5}, [0, 0, 0, 16, 25, 25]),
    ],
)
def test_the_shares_of_samples(options, shares):
    found = drawn(np.log([1, 2, 3, 4, 5, 5]), 4000, max_tokens=1, **options)
    counts = np.bincount([each.tokens[0].id for each in found], minlength=6)
    assert counts / 4000 == pytest.approx(np.divide(shares, sum(shares)), abs=0.025)
    assert (counts > 0).tolist() == [share > 0 for share in shares]
    assert found[0].log_probability == pytest.approx(np.log(min(5, found[0].tokens[0].id + 1) / 20))


_nucleus = jax.jit(steps.nucleus)


@given(st.integers(0, 10**6), st.floats(0, 0.999))
def test_the_nucleus_is_the_shortest_run_of_the_sorted_tokens(seed, mass):
    probabilities = np.float32(np.random.default_rng(seed).dirichlet([0.3] * 20))
    order = np.argsort(-probabilities)
    count = np.searchsorted(probabilities[order].cumsum(), mass) + 1
    assert set(np.flatnonzero(_nucleus(probabilities[None], float(mass))[0])) == set(order[:count])


@given(st.integers(0, 10**6), st.floats(0.1, 2), st.floats(-2, 2))
@example(1, 0.1, -1.817500709527959)  # its best score depends on whether a product and a sum are fused
def test_penalties_count_what_was_drawn(seed, frequency, presence):
    logits, ids = np.float32([-99, *np.random.default_rng(seed).normal(size=5)]), []
    for _ in range(8):
        counts = np.bincount(ids, minlength=6) if ids else np.zeros(6)
        ids.append(int(np.argmax(logits - frequency * counts - presence * (counts > 0))))
    penalties = {"frequency_penalty": frequency, "presence_penalty": presence}
    for greedy in ({"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}):
        assert drawn(logits, 1, max_tokens=8, **greedy, **penalties)[0].ids == ids


@given(st.integers(0, 10**6), st.sampled_from([1, 256, 700]))
def test_the_likeliest_is_the_first_of_its_equals(seed, size):
    logits = np.random.default_rng(seed).integers(-300, 0, (3, size)).astype(np.float32)
    assert steps.top_tokens(logits, 1).top_ids[:, 0].tolist() == logits.argmax(1).tolist()


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.6, 2.0]))
def test_enough_beams_find_the_best_of_all_texts(seed, penalty):
    logs = np.float32(np.log(np.random.default_rng(seed).dirichlet([1] * 3, 3)))
    texts = [
        (*ids, last) for n in range(3) for ids in itertools.product((1, 2), repeat=n) for last in (0, 1, 2)
    ]

    def score(ids):
        return logs[(1, *ids[:-1]), ids].sum() / len(ids) ** penalty

    sampling = SamplingParams(max_tokens=3, beams=15, length_penalty=penalty)
    (found,) = decode.beam_search(*chain(logs, 15, 3), [hypothesis(sampling)], 0)
    expected = sorted(score(ids) for ids in texts if len(ids) == 3 or ids[-1] == 0)[::-1]
    assert [score([step.id for step in each.tokens]) for each in found] == pytest.approx(expected, abs=1e-5)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=9), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_a_stop_string_is_neither_returned_nor_streamed(ids, stops):
    growing, shown = hypothesis(SamplingParams(max_tokens=len(ids), stop=stops)), []
    while not growing.finish:
        growing = growing.extended(ScoredToken(ids[len(growing.tokens)], -1.0, []))
        shown.append(growing.stable_text())
    whole, completion = detokenize((), growing.ids), growing.completion()
    assert not any(stop in detokenize((), growing.ids[:-1]) for stop in stops)
    assert completion.text == min([whole, *(whole.partition(stop)[0] for stop in stops)], key=len)
    assert (completion.finish == "stop") == (completion.text != whole)
    assert all(completion.text.startswith(text) for text in shown)
    assert completion.ids == next(
        ids[:n] for n in range(10) if len(detokenize((), ids[:n])) >= len(completion.text)
    )


@given(st.lists(st.integers(1, 3000), max_size=40), st.integers(1, 5000), st.sampled_from([1, 3, 4]))
def test_batches_hold_each_row_once_within_their_budget(lengths, tokens, devices):
    found = list(group_by_length(lengths, tokens, 8, devices))
    assert sorted(n for members, _ in found for n in members) == list(range(len(lengths)))
    for members, rows in found:
        longest = max(lengths[n] for n in members)
        assert longest <= bucket_size(longest) < max(longest + 16, longest * 1.25)
        assert len(members) <= rows
        assert (rows - devices) * bucket_size(longest) < tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"top_k": 0}, "at least 1"),
        ({"presence_penalty": 2.5}, "from -2 to 2"),
        ({"n": 3, "best_of": 2}, "best_of must be at least"),
        ({"n": 3, "beams": 2}, "beams must be at least"),
        ({"beams": 2, "top_k": 5}, "no meaning in beam search"),
        ({"length_penalty": 0.6}, "is for beam search"),
        ({"stop": ""}, "cannot be empty"),
    ],
)
def test_options_that_cannot_be(options, message):
    with pytest.raises(UserError, match=message):
        SamplingParams(**options)
