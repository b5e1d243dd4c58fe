"""Which documents a corpus holds out."""

import collections
import json
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from llm import storage as llm_storage
from llm.data.corpus import Corpus
from llm.prepare import shards, validation
from llm.tokenizer import base, load_tokenizer
from testing.synthetic import prepare_texts
from tests.helpers import stories

BYTES = load_tokenizer("bytes")
STORED = Path(__file__).parents[1] / "stored"
PAGES = [f"{n} {story}" for n, story in enumerate(stories(1000, 0))]


def hashed(text):
    return xxhash.xxh3_64_intdigest(text.encode().strip())


def ranked(template, rank):
    """A text whose hash comes just after the `rank` lowest of the pages."""
    low, high = [0, *sorted(map(hashed, PAGES))][rank : rank + 2]
    return next(text for n in range(10**6) if low < hashed(text := f"{n} {template}") < high)


def texts_in(ids):
    return bytes(np.where(ids == BYTES.eos, 0, ids).tolist()).decode().split("\0")[:-1]


def split(corpus):
    """The texts that are trained on, and those that are evaluated."""
    return texts_in(corpus.read_train(0, corpus.train_tokens)), texts_in(corpus.read_validation(1 << 30)[0])


def test_the_hash_is_part_of_the_format(monkeypatch):
    assert validation.hash_and_size("") == (0x2D06800538D394C2, 0)  # XXH3's published value
    assert validation.hash_and_size("\n Grüße, 世界\r\n") == (0x061C32791C6788D4, 19)
    monkeypatch.setattr(validation, "_CHUNK", 3)
    assert validation.hash_and_size("\n Grüße, 世界\r\n") == (0x061C32791C6788D4, 19)


def length(example):
    return sum(len(side) + 1 for side in example)


def expected_threshold(examples, fraction, most_tokens, most_documents, most_held):
    """The rule of docs/data.md, one text at a time."""

    total, held, threshold = sum(map(length, examples)), [], None
    by_hash = collections.defaultdict(list)
    for example in examples:
        if 2 * length(example) <= total:
            by_hash[hashed(example[0])].append(example)
    share = fraction * total
    for value in sorted(by_hash) if fraction and [len(examples)] != [*map(len, by_hash.values())] else ():
        more = held + by_hash[value]
        evaluated = [length(each) for each in set(held) if length(each) <= most_tokens]
        wanted = sum(map(length, held)) < share and sum(map(length, more)) <= 2 * share
        if value < fraction * 2**64:
            wanted |= sum(map(length, set(held))) < share and sum(map(length, set(more))) <= 2 * share
        capped = sum(evaluated) >= most_tokens or len(evaluated) >= most_documents or len(more) > most_held
        if held and (capped or not wanted or len(more) == len(examples)):
            break
        held, threshold = more, value
    if held and min(map(length, held)) > most_tokens:
        return min(by_hash)
    return threshold


WORDS = st.text("ab", min_size=1, max_size=4) | st.text("c", min_size=1, max_size=60)


@given(
    pairs=st.lists(st.tuples(WORDS, st.sampled_from(["x", "yy", "z" * 30])), min_size=1, max_size=80),
    paired=st.booleans(),
    fraction=st.sampled_from([0, 0.02, 0.2, 0.35, 0.5]),
    caps=st.tuples(st.integers(10, 300), st.integers(1, 20), st.integers(1, 60)),
    part_bytes=st.integers(50, 2000),
)
def test_all_that_is_under_the_threshold_is_held_out_whatever_the_shards(
    pairs, paired, fraction, caps, part_bytes
):
    examples = pairs if paired else [pair[:1] for pair in pairs]
    names = ("MAX_VALIDATION_TOKENS", "MAX_VALIDATION_DOCUMENTS", "MAX_HELD_OUT")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(validation, _FIRST_READ=1, **dict(zip(names, caps, strict=True))),
        mock.patch.object(shards, "_BATCH_CHARS", 50),
    ):
        texts = [side for example in examples for side in example]
        options = {"paired": paired, "validation": fraction, "part_bytes": part_bytes}
        corpus = prepare_texts(texts, BYTES, Path(folder), **options)
        trained, evaluated = (list(zip(*[iter(each)] * (1 + paired), strict=True)) for each in split(corpus))
    threshold = expected_threshold(examples, fraction, *caps)
    assert corpus.manifest.validation_threshold == (threshold and f"{threshold:016x}")
    half = sum(map(length, examples)) / 2
    assert trained == [
        x for x in examples if threshold is None or hashed(x[0]) > threshold or length(x) > half
    ]
    assert trained
    assert bool(evaluated) == (threshold is not None)
    assert len(set(evaluated)) == len(evaluated) <= caps[1]
    assert set(evaluated) <= set(examples) - set(trained)


@pytest.mark.parametrize("rank", [0, 5])
def test_boilerplate_is_evaluated_once_and_never_trained_on(tmp_path, rank):
    notice = ranked("Please enable JavaScript to see this page.", rank)
    texts = [text for page in PAGES for text in (page, notice)]
    trained, evaluated = split(prepare_texts(texts, BYTES, tmp_path, part_bytes=20_000))
    assert (trained.count(notice), evaluated.count(notice)) == (0, 1)
    assert 10 < len(evaluated) < 35
    assert sorted(trained + evaluated) == sorted([*PAGES, notice])


def test_a_book_that_is_most_of_the_corpus_is_trained_on_even_with_the_lowest_hash(tmp_path):
    book = ranked("word " * 400, 0)
    trained, evaluated = split(prepare_texts([book, PAGES[0][:100]], BYTES, tmp_path))
    assert (trained, evaluated) == ([book], [PAGES[0][:100]])


def test_a_corpus_of_copies_loses_its_share_and_no_more(tmp_path):
    corpus = prepare_texts(PAGES * 10, BYTES, tmp_path, part_bytes=200_000)
    trained, evaluated = split(corpus)
    assert len(trained) + 10 * len(evaluated) == 10_000
    assert 0.02 <= 1 - corpus.train_tokens / corpus.tokens < 0.03


def test_the_threshold_stops_short_of_a_document_that_training_needs(tmp_path):
    book = ranked("word " * 4000, 5)
    trained, evaluated = split(prepare_texts([*PAGES, book], BYTES, tmp_path))
    assert (book in trained, evaluated) == (True, sorted(PAGES, key=hashed)[:5])


def test_a_document_over_the_cap_is_held_out_and_not_evaluated(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MAX_VALIDATION_TOKENS", 600)
    monkeypatch.setattr(base, "_CHUNK_CHARS", 300)
    book = ranked("word " * 200, 0)
    trained, evaluated = split(prepare_texts([*PAGES, book], BYTES, tmp_path))
    assert sorted(trained + evaluated) == sorted(PAGES)
    assert sum(len(text) + 1 for text in evaluated) >= 600


def test_two_corpora_agree_under_both_thresholds_whatever_their_formats(cli, workspace, tmp_path):
    tokenizer = load_tokenizer(str(model := workspace / "tokenizer.model"))
    (tmp_path / "old.txt").write_bytes("\r\n".join(PAGES[:600]).encode())
    (tmp_path / "new.jsonl").write_text("".join(json.dumps({"text": f"{t}\n"}) + "\n" for t in PAGES[::-1]))
    ids = np.concatenate([[*tokenizer.encode(page), tokenizer.eos] for page in PAGES[:800]])
    ids.astype("<u2").tofile(tmp_path / "ids.bin")
    for name, pages, options in [
        ("old.txt", PAGES[:600], ["--tokenizer", "bytes", "--split", "line"]),
        ("new.jsonl", PAGES, ["--tokenizer", model]),
        ("ids.bin", PAGES[:800], ["--tokenizer", model]),
    ]:
        cli("data", "prepare", tmp_path / name, *options, "--out", out := tmp_path / name[:3])
        threshold = cli("data", "stats", out, "--json").json["validation_threshold"]
        assert threshold in cli("data", "stats", out).out
        corpus = Corpus(out)
        spans = corpus.held_out.tolist()
        held = {
            corpus.tokenizer().decode(corpus.read(start, end).tolist()).strip() for start, end, _ in spans
        }
        assert held == {page for page in pages if hashed(page) <= int(threshold, 16)}
        assert len(held) > 5


@pytest.mark.parametrize(
    ("texts", "options", "warning"),
    [
        (["Same."] * 500, [], "too often the same to hold out 2%; 0% is held out"),
        (PAGES, ["--validation", 0], ""),
    ],
)
def test_nothing_held_out_has_no_threshold(cli, tmp_path, texts, options, warning):
    (source := tmp_path / "a.txt").write_text("\n".join(texts))
    command = "data", "prepare", source, "--split", "line", "--tokenizer", "bytes", "--json"
    result = cli(*command, *options, "--out", tmp_path / "out")
    assert (result.json["validation_documents"], result.json["validation_threshold"]) == (0, None)
    assert warning in result.err
    assert ("Warning" in result.err) == bool(warning)


def test_only_the_start_of_most_shards_candidates_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MAX_VALIDATION_DOCUMENTS", 50)
    monkeypatch.setattr(validation, "_FIRST_READ", 4)
    monkeypatch.setattr(validation, "REQUESTS_AT_ONCE", 1)
    with mock.patch.object(validation, "storage", wraps=llm_storage) as storage:
        corpus = prepare_texts((f"{n:05}" for n in range(10_000)), BYTES, tmp_path, part_bytes=1000)
    read = sum(call.args[2] for call in storage.read.call_args_list) // validation.CANDIDATE.itemsize
    assert (len(corpus.manifest.shards), len(corpus.held_out)) == (50, 50)
    assert read < 50 * 50 / 2


def test_a_corpus_of_the_first_release_keeps_its_held_out_documents(cli):
    stats = cli("data", "stats", STORED / "corpus", "--json").json
    documents = (STORED / "corpus/validation.index").stat().st_size // 24
    assert stats["validation_threshold"] is None
    assert stats["validation_documents"] == stats["evaluated_documents"] == documents > 0
