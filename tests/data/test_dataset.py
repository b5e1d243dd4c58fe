import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError
from llm.config.data import DataConfig
from llm.data.corpus import Corpus
from llm.data.dataset import Dataset
from llm.data.packing import pack_documents, validation_samples
from llm.data.rows import PADDING, SampleShape
from llm.tokenizer import load_tokenizer
from testing.synthetic import prepare_texts
from tests.helpers import stories


def dataset_of(corpus, seq_len=16, seed=0, **shape):
    config = DataConfig(seq_len=seq_len, corpora={"a": {}})
    return Dataset(config, {"a": corpus}, seed, SampleShape(seq_len, 1, **shape))


def test_every_epoch_is_the_training_text_and_nothing_held_out(workspace):
    corpus = Corpus(workspace / "big")
    eos, (held_out, _) = corpus.manifest.eos, corpus.read_validation(1 << 30)
    held = {tuple(part) for part in np.split(held_out, np.flatnonzero(held_out == eos) + 1)}
    text = [i for ids in corpus if (*ids, eos) not in held for i in (*ids, eos)]
    assert len(text) < corpus.tokens
    rows, dataset = (len(text) - 1) // 16, dataset_of(corpus)
    for epoch in (0, 1, 7):
        positions = range(epoch * rows, (epoch + 1) * rows)
        ordered = dataset.rows(positions).ids[np.argsort([dataset.sample_index(n).row for n in positions])]
        assert ordered[:, :-1].ravel().tolist() == text[: rows * 16]
        assert ordered[:, 1:].ravel().tolist() == text[1 : rows * 16 + 1]


def test_rows_depend_on_neither_shards_nor_batches(tmp_path):
    tokenizer = load_tokenizer("bytes")
    one, many = (
        dataset_of(prepare_texts(stories(60, 0), tokenizer, tmp_path / str(n), part_bytes=n))
        for n in (10**6, 50)
    )
    parts = [many.rows(range(start, start + 25)).ids for start in reversed(range(0, 600, 25))]
    np.testing.assert_array_equal(one.rows(range(600)).ids, np.concatenate(parts[::-1]))


def test_noise_is_a_function_of_seed_row_and_epoch(workspace):
    corpus = Corpus(workspace / "small")
    rows = (corpus.train_tokens - 1) // 16

    def keys(epoch, **settings):
        dataset, positions = dataset_of(corpus, **settings), range(epoch * rows, (epoch + 1) * rows)
        return {dataset.sample_index(n).row: int(dataset.rows(range(n, n + 1)).keys[0]) for n in positions}

    different = [keys(0), keys(1), keys(2), keys(0, seed=1)]
    assert len({key for each in different for key in each.values()}) == 4 * rows
    assert [keys(epoch, mask_copies=2) for epoch in range(4)] == different[:2] * 2


def test_a_corpus_shorter_than_a_row_is_refused(workspace):
    with pytest.raises(UserError, match="too few for one sample"):
        dataset_of(Corpus(workspace / "small"), seq_len=10_000)


def test_documents_get_their_own_segments_and_positions():
    rows = np.array([[5, 6, 0, 7, 8, 0, PADDING], [0, 5, 5, 5, 0, 0, 5]], np.int32)
    tokens = pack_documents(rows, eos=0, mask_documents=True)
    assert tokens.segments.tolist() == [[1, 1, 2, 2, 2, 3, 0], [1, 1, 1, 1, 2, 3, 3]]
    assert tokens.positions.tolist() == [[0, 1, 0, 1, 2, 0, 0], [0, 1, 2, 3, 0, 0, 1]]
    opened = pack_documents(rows, eos=0, mask_documents=False)
    assert (opened.segments, opened.positions[1].tolist()) == (None, list(range(7)))


@given(ids=st.lists(st.integers(0, 9), min_size=1), seq_len=st.integers(1, 9))
def test_each_validation_token_is_a_target_once(ids, seq_len):
    rows = validation_samples(np.array(ids), 0, SampleShape(seq_len, 1))
    real = rows[:, 1:] != PADDING
    assert (rows[:, 1:][real].tolist(), rows[:, :-1][real].tolist()) == (ids, [0, *ids[:-1]])
