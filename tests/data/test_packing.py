"""Array routines of the data path, against loops."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from llm.data.packing import interleave
from llm.model import flops
from llm.types import Tokens

SEEDS = st.integers(0, 2**32)


@given(SEEDS, st.integers(1, 3), st.integers(1, 12), st.sampled_from([-1, (-1, 0, 7)]))
def test_interleave(seed, count, width, fill):
    generator = np.random.default_rng(seed)
    slots = [
        (generator.random((3, 5)) < generator.random(), generator.integers(99, size=(3, 5, *np.shape(fill))))
        for _ in range(count)
    ]
    rows = [[x[b, t] for t in range(5) for kept, x in slots if kept[b, t]] for b in range(3)]
    expected = [(row + [fill] * width)[:width] for row in rows]
    np.testing.assert_array_equal(interleave(width, fill, *slots), expected)


@given(SEEDS, st.booleans(), st.booleans())
def test_keys_seen_across_two_stacks(seed, query_segments, key_segments):
    generator = np.random.default_rng(seed)
    ours = generator.integers(4, size=(3, 5)) if query_segments else np.ones((3, 5), int)
    theirs = generator.integers(3, size=(3, 7)) if key_segments else np.ones((3, 7), int)
    queries = Tokens(ours, ours, ours if query_segments else None)
    keys = Tokens(theirs, theirs, theirs if key_segments else None)
    expected = ((ours[:, :, None] == theirs[:, None]) & (theirs[:, None] > 0)).sum(-1)
    np.testing.assert_array_equal(flops._keys_in_segment(queries, keys), expected)
