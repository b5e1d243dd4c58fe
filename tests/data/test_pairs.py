import gzip
import itertools
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError
from llm.data.corpus import Corpus
from llm.prepare.job import prepare
from llm.tokenizer import base, load_tokenizer
from testing.synthetic import Strings, prepare_texts
from tests.data.brevity import examples
from tests.helpers import stories

BYTES = load_tokenizer("bytes")
STORED = Path(__file__).parents[1] / "stored/corpus"
SIDE = st.text(min_size=1).filter(str.strip)  # a pair with a blank side is left out
PAIRS = st.lists(st.tuples(SIDE, SIDE), min_size=1, max_size=30)


def flat(pairs):
    return [side for pair in pairs for side in pair]


def pairs_in(ids):
    *texts, rest = bytes(np.where(ids == BYTES.eos, 255, ids).tolist()).split(b"\xff")
    assert not rest
    return [
        (source.decode(), target.decode()) for source, target in zip(texts[::2], texts[1::2], strict=True)
    ]


@examples(20, 60)
@given(pairs=PAIRS, part_bytes=st.integers(1, 200), validation=st.floats(0, 0.5), chunk=st.integers(1, 8))
def test_each_pair_is_whole_and_in_exactly_one_part(pairs, part_bytes, validation, chunk):
    pairs = [(f"{n} {source}", target) for n, (source, target) in enumerate(pairs)]
    with tempfile.TemporaryDirectory() as folder, mock.patch("llm.data.corpus._PAIR_CHUNK", chunk):
        options = {"part_bytes": part_bytes, "validation": validation}
        corpus = prepare_texts(flat(pairs), BYTES, Path(folder), paired=True, **options)
        assert (corpus.paired, corpus.documents) == (True, len(pairs))
        assert [BYTES.decode(ids.tolist()) for ids in corpus] == flat(pairs)
        ids, held_bytes = corpus.read_validation(1 << 30)
        held_out = pairs_in(ids)
        assert held_bytes == len("".join(flat(held_out)).encode())
        assert bool(held_out) == (len(pairs) > 1 and validation > 0)
        training = pairs_in(corpus.read_train(0, corpus.train_tokens))
        assert training == [pair for pair in pairs if pair not in held_out]
        assert sorted(training + held_out) == sorted(pairs)
        lengths = [[len(side.encode()) + 1 for side in pair] for pair in training]
        chunks = list(corpus.train_pairs())
        assert [c.tolist() for c in chunks] == [lengths[n : n + chunk] for n in range(0, len(lengths), chunk)]
        assert all(c.dtype == np.int64 for c in chunks)


def test_a_long_side_stays_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_CHUNK_CHARS", 300)
    long = " ".join(stories(50, 0))
    corpus = prepare_texts([long, "a", "b", long], BYTES, tmp_path, paired=True, validation=0, part_bytes=10)
    assert next(corpus.train_pairs()).tolist() == [[len(long) + 1, 2], [2, len(long) + 1]]


@pytest.mark.parametrize(("limit", "count"), [(1, 1), (7, 1), (13, 1), (14, 2), (20, 2), (1000, 10)])
def test_validation_is_read_in_whole_pairs(tmp_path, limit, count):
    pairs = [(f"{n:02}", "xyz") for n in range(20)]
    corpus = prepare_texts(flat(pairs), BYTES, tmp_path, paired=True, validation=0.5)
    ids, size = corpus.read_validation(limit)
    assert (len(set(pairs_in(ids)) & set(pairs)), len(ids), size) == (count, 7 * count, 5 * count)


def test_pairing_changes_the_digest_and_not_the_files(tmp_path):
    plain, paired = (
        prepare_texts("ab", BYTES, tmp_path / str(p), paired=p, validation=0) for p in (False, True)
    )
    assert plain.manifest.shards == paired.manifest.shards
    assert plain.digest != paired.digest
    with pytest.raises(ValueError, match="not a paired corpus"):
        next(plain.train_pairs())


def test_an_unpaired_corpus_is_written_as_the_stored_one_was(tmp_path):
    stored, texts = Corpus(STORED), iter(stories(30, 0))
    files = [
        Strings(list(itertools.islice(texts, each.documents)), size=9) for each in stored.manifest.shards
    ]
    again = prepare(files, stored.tokenizer(), tmp_path, cores=1, part_bytes=9).corpus
    assert (stored.paired, stored.digest) == (False, "94cd2568f83c08f6")
    newer = {"validation", "evaluated", "validation_threshold", "special_token_records"}
    assert again.manifest.model_dump(exclude=newer) == stored.manifest.model_dump(exclude=newer)


def test_a_source_without_a_target_is_refused(tmp_path):
    manifest = prepare_texts("abc", BYTES, tmp_path).manifest
    (tmp_path / "corpus.json").write_text(manifest.model_copy(update={"paired": True}).model_dump_json())
    with pytest.raises(UserError, match="without a target"):
        Corpus(tmp_path)


def test_a_damaged_index_gives_no_lengths(tmp_path):
    corpus = prepare_texts("abcd", BYTES, tmp_path, paired=True)
    (tmp_path / "00000.index").write_bytes(b"\1" + (tmp_path / "00000.index").read_bytes()[1:])
    with pytest.raises(UserError, match=r"00000\.index does not match"):
        next(corpus.train_pairs())


def test_both_kinds_of_input_make_the_same_corpus(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = [(f"Where is {n}?", "Zwölftonmusik " * (n % 5)) for n in range(100)]
    Path("a.jsonl").write_text("\n".join(json.dumps({"t": {"en": en, "de": de}}) for en, de in pairs))
    Path("a.en.gz").write_bytes(gzip.compress("".join(f"{en}\n" for en, _ in pairs).encode()))
    Path("a.de").write_text("".join(f"{de}\n" for _, de in pairs), encoding="utf-8")
    named = ["a.jsonl", "--source-field", "t.en", "--target-field", "t.de"]
    cli("tokenizer", "train", *named, "--vocab-size", 430, "--out", "t.model")
    assert {"Where", "Zwölftonmusik"} <= set(load_tokenizer("t.model").vocabulary())

    one = cli("data", "prepare", *named, "--tokenizer", "t.model", "--out", "one")
    assert "one: 80 pairs" in one.out
    assert "Left out 20 pair(s)" in one.err
    files = ["a.en.gz", "--target", "a.de", "--split", "line"]
    two = json.loads(cli("data", "prepare", *files, "--tokenizer", "t.model", "--out", "two", "--json").out)
    assert (two["documents"], two["empty"], Corpus("two").digest) == (80, 20, Corpus("one").digest)

    records = [json.loads(line) for line in cli("data", "cat", "two").out.splitlines()]
    assert [(r["text"], r["target_text"]) for r in records] == [pair for pair in pairs if pair[1]]
    assert flat((r["ids"], r["target_ids"]) for r in records) == [ids.tolist() for ids in Corpus("two")]
