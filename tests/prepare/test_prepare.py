import errno
import gzip
import itertools
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from llm import UserError, lock
from llm.data.corpus import Corpus
from llm.distributed import hosts
from llm.errors import Fault
from llm.prepare import output, shards
from llm.prepare.job import prepare
from llm.readers.base import ReadOptions
from llm.readers.inputs import open_inputs
from llm.storage import local_path
from llm.tokenizer import base, load_tokenizer
from testing.synthetic import Strings, prepare_texts
from tests.helpers import contents, stories

BYTES = load_tokenizer("bytes")
TEXTS = stories(260, 0)


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture
def source(tmp_path):
    """A plain and a compressed file of several parts each, and small files that share one."""
    (folder := tmp_path / "in").mkdir()
    (folder / "a.jsonl").write_bytes(lines([*TEXTS[:100], ""]))
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines([*TEXTS[100:250], None, ""])))
    for n, text in enumerate(TEXTS[250:]):
        (folder / f"c{n}.txt").write_text(text)
    return folder


def run(source, out, tokenizer=BYTES, options=ReadOptions(), **settings):  # noqa: B008
    """The result, and how many tokens it took to get there."""
    reports = [0]
    settings = {"cores": 1, "part_bytes": 2000, "progress": reports.append} | settings
    return *prepare(open_inputs([str(source)], options), tokenizer, out, **settings), reports[-1]


def stop_after(limit):
    def progress(tokens):
        if tokens > limit:
            raise KeyboardInterrupt

    return progress


def interrupted(source, out, limit, **settings):
    with pytest.raises(KeyboardInterrupt):
        run(source, out, progress=stop_after(limit), **settings)
    return sum(path.stat().st_size // 2 for path in out.glob("*.tokens"))


def test_the_files_do_not_depend_on_the_workers(source, tmp_path, workspace):
    tokenizer = load_tokenizer(str(workspace / "tokenizer.model"))
    for cores in (1, 2):
        corpus, stats, tokens = run(source, tmp_path / str(cores), tokenizer, cores=cores)
        assert [tokenizer.decode(ids.tolist()) for ids in corpus] == TEXTS
        assert (stats.empty, tokens, len(corpus.manifest.shards) > 10) == (3, corpus.tokens, True)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def test_a_pipe_among_the_inputs_is_read_by_the_process_that_has_it(source, tmp_path):
    read, write = os.pipe()
    os.write(write, b"Piped.")
    os.close(write)
    inputs = open_inputs([str(source), f"/dev/fd/{read}"])
    corpus = prepare(inputs, BYTES, tmp_path / "out", cores=2, part_bytes=2000).corpus
    os.close(read)
    assert [BYTES.decode(ids.tolist()) for ids in corpus] == [*TEXTS, "Piped."]


def test_each_resume_goes_on_from_the_finished_shards(source, tmp_path):
    whole, out, kept = run(source, tmp_path / "whole")[0], tmp_path / "out", 0
    for _ in range(4):
        kept, before = interrupted(source, out, 5000), kept
        assert before + 2500 < kept <= before + 5000
        with pytest.raises(UserError, match="unfinished"):
            Corpus(out)
    _, stats, tokens = run(source, out)
    assert (tokens, stats.empty) == (whole.tokens - kept, 3)
    assert contents(out) == contents(whole.path)


def test_a_corpus_inside_its_input_folder_is_no_input(source, tmp_path):
    whole = run(source, tmp_path / "whole")[0]
    interrupted(source, source / "out", 10_000)
    assert contents(run(source, source / "out")[0].path) == contents(whole.path)


def rewrite(source, out):
    path = source / "a.jsonl"
    path.write_bytes(path.read_bytes().replace(b"cat", b"dog"))
    os.utime(path, (1, 1))


@pytest.mark.parametrize(
    "change",
    [
        rewrite,
        lambda source, out: (source / "0.txt").write_text("New, and first."),
        lambda source, out: (source / "a.jsonl").unlink(),
        lambda source, out: (out / "00000.tokens").write_bytes(b""),
        lambda source, out: (out / "00000.checksums").unlink(),
        lambda source, out: (out / "00000.receipt").write_text("{"),
    ],
)
def test_a_resume_keeps_nothing_that_has_changed(source, tmp_path, change):
    interrupted(source, tmp_path / "out", 20_000)
    change(source, tmp_path / "out")
    assert contents(run(source, tmp_path / "out")[0].path) == contents(run(source, tmp_path / "new")[0].path)


def test_a_resume_with_another_tokenizer_or_field_starts_again(tmp_path, workspace):
    source = tmp_path / "a.jsonl"
    source.write_text("".join(json.dumps({"text": text, "loud": text.upper()}) + "\n" for text in TEXTS))
    other = load_tokenizer(str(workspace / "tokenizer.model"))
    for n, settings in enumerate([{"tokenizer": other}, {"options": ReadOptions("loud")}]):
        interrupted(source, tmp_path / str(n), 20_000)
        corpus, _, tokens = run(source, tmp_path / str(n), **settings)
        assert tokens == corpus.tokens


@pytest.mark.parametrize("mend", [True, False])
def test_a_broken_line_costs_only_its_own_file(source, tmp_path, mend):
    (source / "d.jsonl").write_bytes(lines(TEXTS[:30]) + b"{\n")
    with pytest.raises(UserError, match=r"d\.jsonl:31: .*--skip-bad"):
        run(source, tmp_path / "out")
    if mend:
        (source / "d.jsonl").write_bytes(lines(TEXTS[:30]))
    corpus, stats, tokens = run(source, tmp_path / "out", skip_bad=not mend)
    assert [BYTES.decode(ids.tolist()) for ids in corpus] == TEXTS + TEXTS[:30]
    assert (stats.skipped, tokens <= len("".join(TEXTS[:30])) + 30) == (not mend, True)


def test_a_skipped_record_is_not_forgiven_by_a_resume(source, tmp_path):
    (source / "0.jsonl").write_bytes(lines(["a"]) + b"{\n")
    interrupted(source, tmp_path / "out", 10_000, skip_bad=True)
    with pytest.raises(UserError, match=r"0\.jsonl:2"):
        run(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("failing", "error", "message"),
    [(map(local_path, ["a://b"]), UserError, "a URL"), (map(signal.raise_signal, [9]), Fault, "killed")],
)
def test_a_workers_failure_stops_the_others(tmp_path, failing, error, message):
    endless = Strings(map(str, range(1 << 60)))
    with pytest.raises(error, match=message):
        prepare([endless, Strings(failing)], BYTES, tmp_path / "out", cores=2, part_bytes=1 << 40)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("number", [2, 11])
def test_a_shard_that_cannot_be_stored_stops_the_work(tmp_path, monkeypatch, number):
    def move(source, path):
        if path.name == f"{number:05}.tokens":
            raise OSError(errno.ENOSPC, "No space left on device")
        source.replace(path)

    monkeypatch.setattr(output, "_move", move)
    with pytest.raises(Fault, match="No space left"):
        prepare_texts(["ten chars."] * 12, BYTES, tmp_path, part_bytes=10)
    assert len(list(tmp_path.glob("*.receipt"))) == number
    assert not list(tmp_path.glob(".*"))


def test_a_long_document_is_shared_by_threads_and_stays_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_CHUNK_CHARS", 300)
    monkeypatch.setattr(shards, "_BATCH_CHARS", 500)
    texts, reports = ["é", " é".join(TEXTS), "b"], []
    corpus = prepare([Strings(texts, size=1)], BYTES, tmp_path, cores=3, progress=reports.append).corpus
    assert [BYTES.decode(ids.tolist()) for ids in corpus] == texts
    assert (corpus.bytes, len(reports) > 30) == (len("".join(texts).encode()), True)


def test_reading_never_runs_far_ahead_of_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_BATCH_CHARS", 1000)
    read, lead = [0], []

    def documents():
        for _ in range(2000):
            read[0] += 100
            yield "x" * 99

    source = Strings(documents(), size=1)
    prepare([source], BYTES, tmp_path, cores=2, progress=lambda written: lead.append(read[0] - written))
    assert max(lead) < 11_000


class Fixed(base.Bytes):
    def __init__(self, ids):
        super().__init__()
        self.vocab_size, self._ids = 70_001, ids

    def encode_piece(self, text):
        return np.array(self._ids, np.int32)


@pytest.mark.parametrize("ids", [[70_000, 65_536, 1], []])
def test_ids_beyond_16_bits_or_none_at_all(tmp_path, ids):
    assert [each.tolist() for each in prepare_texts("ab", Fixed(ids), tmp_path)] == [ids, ids]


def test_a_tokenizer_that_ends_documents_by_itself_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"'a'.* end-of-text token"):
        prepare_texts("a", Fixed([1, BYTES.eos]), tmp_path)


def test_an_early_failure_leaves_nothing_and_nothing_else_is_overwritten(tmp_path):
    with pytest.raises(UserError, match="a URL"):
        prepare_texts(itertools.chain(TEXTS, map(local_path, ["a://b"])), BYTES, tmp_path / "corpus")
    assert not (tmp_path / "corpus").exists()
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        prepare_texts(["a"], BYTES, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_corpus_that_is_finished_while_the_lock_is_awaited_is_not_overwritten(tmp_path, monkeypatch):
    def after_the_holder(out, busy):
        monkeypatch.undo()
        prepare_texts(["first"], BYTES, out)
        return lock.holding(out, busy)

    monkeypatch.setattr(lock, "holding", after_the_holder)
    with pytest.raises(UserError, match="already exists"):
        prepare_texts(["second"], BYTES, tmp_path)
    assert [BYTES.decode(ids.tolist()) for ids in Corpus(tmp_path)] == ["first"]
    assert not list(tmp_path.glob(".*"))


def test_hosts_that_disagree_on_the_inputs_stop_before_they_write(tmp_path, monkeypatch):
    monkeypatch.setattr(hosts, "gather", lambda ours=None: [ours, ours, "another host's"])
    with pytest.raises(UserError, match="Hosts 0 and 2 see different input files"):
        prepare_texts(["a"], BYTES, tmp_path / "corpus")
    assert not (tmp_path / "corpus").exists()


def test_the_command_counts_what_it_leaves_out(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_bytes(lines([*TEXTS, ""]) + b"{\n[\n")
    command = "data", "prepare", "a.jsonl", "--tokenizer", "bytes", "--out", "out", "--json"
    assert "a.jsonl:262" in cli(*command, status=2).err
    result = cli(*command, "--skip-bad")
    assert [result.json[key] for key in ("documents", "empty", "skipped")] == [260, 1, 2]
    assert "Skipped 2" in result.err and "a.jsonl:262" in result.err
    training = cli("tokenizer", "train", "a.jsonl", "--skip-bad", "--vocab-size", 420, "--out", "a.model")
    assert "Skipped 2" in training.err and "1 empty" in training.err
