"""What a folder contributes, and what each file is taken for."""

import bz2
import gzip
import io
import logging
import lzma
import os
import random
import re
import shutil
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.compression import zstd
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.summary.writer.record_writer import RecordWriter

from llm import UserError
from llm.readers import selection
from llm.readers.base import ReadOptions
from llm.readers.inputs import Texts, open_inputs, read_records
from llm.readers.selection import select_files
from llm.readers.sources import Source

STORED = Path(__file__).parents[1] / "stored"
LINES = b'{"text": "a"}\n{"text": "b"}\n'
NOISE = random.Random(0).randbytes(4000)
HUB = "data/train-00000-of-00002-0a1b.parquet data/train-00001-of-00002-ff3c.parquet"
BOOKS = "emma.txt test_driven.txt the-train-robbery.txt valid-reasons.txt"
SOURCE = "eval.py lib/README.md lib/model.py notes.txt test/test_model.py train.py"


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path):
    yield f"{tmp_path}/d" if request.param == "local" else f"memory://{tmp_path}/d"
    fsspec.filesystem("memory").store.clear()


def fill(folder, names):
    for name in names.split():
        with fsspec.open(f"{folder}/{name}", "w") as file:
            file.write("some words")


def chosen(folder, after="", training=True):
    root = fsspec.url_to_fs(str(folder))[1]
    return " ".join(
        each.path[len(root) + 1 :] for each in select_files(f"{folder}{after}", "utf-8", training)
    )


@pytest.mark.parametrize(
    ("read", "left"),
    [
        ("wiki.train.raw", "wiki.valid.raw wiki.test.raw"),
        ("train.bin", "val.bin prepare.py readme.md meta.pkl input.txt"),
        ("fineweb_train_000001.bin", "fineweb_val_000000.bin"),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz README.md c4.py"),
        (HUB, "data/test-00000-of-00001-77ab.parquet data/validation/0.parquet dataset_infos.json"),
        (
            "train/data-00000-of-00001.arrow",
            "test/data-00000-of-00001.arrow dataset_dict.json train/state.json train/dataset_info.json "
            "train/cache-0123456789abcdef.arrow",
        ),
        ("train/00.jsonl.zst", "val.jsonl.zst test.jsonl.zst SHA256SUMS.txt"),
        ("train.cs train.pl train.pt", "val.cs val.pl test_2016_flickr.pt"),
        ("Train/the-test-match.txt", "Dev/the-train-robbery.txt"),
        ("TinyStories-train.txt", "TinyStories-valid.txt"),
        ("train/a.md", "test/a.md"),
        (
            "a.jsonl",
            "README.md dataset_info.json SHA256SUMS LICENSE-MIT a.jsonl.md5 a.jsonl~ get.sh logo.png",
        ),
        ("a.jsonl b.txt", "CARD.md __MACOSX/x"),
        ("part-00000 part-00001", "_SUCCESS"),
        ("train_times.jsonl web.jsonl", ""),
        (BOOKS, "README.txt download.py"),
        ("a.md dev/README.md dev/testing.md notes.txt training.md", "README.md img/a.png"),
        (SOURCE, "LICENSE package.json lib/__pycache__/model.pyc"),
        ("kept/0.jsonl.gz", "curation.json removed/0.jsonl.gz report.html report.json"),
        ("a.txt", "out/UNFINISHED out/00000.receipt run/run.json run/recipe.yaml run/metrics.jsonl"),
    ],
)
def test_a_folder_gives_its_training_data_and_names_the_rest(folder, caplog, read, left):
    fill(folder, f"{read} {left}")
    with caplog.at_level(logging.INFO, "llm"):
        assert chosen(folder) == read
    assert f"reading {len(read.split())} file(s): {read.split()[0]}" in caplog.text
    shown = caplog.text.partition("Left out")[2]
    more = sum(map(int, re.findall(r"and (\d+) more", shown)))
    assert len(set(left.split()) & set(re.split(r",? ", shown))) + more == len(left.split())
    assert chosen(folder, "/*") == chosen(folder, "/**") == read


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.txt test.txt extra.txt", "no clear split: extra.txt.*@test, @train or @all"),
        ("train.en newstest2014.en", "no clear split: newstest2014.en"),
        ("corpus.txt valid.txt", "validation: valid.txt"),
        ("web.jsonl lambada_test.jsonl", "test: lambada_test.jsonl"),
        ("my_train_data.txt the_test_part.txt", "no clear split"),
        ("train/a.jsonl train/val.jsonl", "no clear split: train/val.jsonl"),
        ("wiki.test.raw", "test: wiki.test.raw"),
        ("a.jsonl a.jsonl.gz", "a.jsonl and a.jsonl.gz, which look like two forms"),
        ("a.csv a.parquet", "two forms"),
        ("a.py b.py c.py table.csv", "both records.*text:"),
        ("README.md LICENSE", "holds no data.*README.md"),
        ("a.jsonl b.jsonl.part", "Finish the download"),
        ("a.txt b.pdf", "Save its text"),
        ("a.txt x/features.json x/dataset_info.json", "TFDS dataset, x/"),
    ],
)
def test_an_ambiguous_folder_is_refused(folder, names, message):
    fill(folder, names)
    with pytest.raises(UserError, match=message):
        chosen(folder)


def test_other_splits_are_read_when_they_are_named(folder, caplog):
    fill(folder, "train.txt dev.txt test/0.txt README.md")
    assert chosen(folder, "@test") == chosen(folder, "/test") == chosen(folder, "/test*") == "test/0.txt"
    assert chosen(folder, "@Val+train") == chosen(folder, "/*.txt@all") == "dev.txt train.txt"
    assert chosen(folder, "/README.md") == chosen(folder, "/READ*") == "README.md"
    assert len(open_inputs([f"{folder}/dev.txt", f"{folder}/train.txt"])) == 2
    assert "dev.txt is read beside the training split" in caplog.text
    fill(folder, "extra.txt")
    assert chosen(folder, "@train") == "train.txt"


def test_a_test_set_is_never_the_training_split_by_default(folder):
    fill(folder, "train.txt test.txt")
    with pytest.raises(UserError, match=r"Say which files.*@test"):
        list(read_records([folder]))
    assert [Path(entry.where).name for entry in read_records([f"{folder}@test"])] == ["test.txt:1"]
    fill(f"{folder}2", "test.txt README.md")
    assert chosen(f"{folder}2", training=False) == "test.txt"


@given(
    before=st.sampled_from(["", "wiki.", "c4-", "my_corpus_", "en/", "v2 "]),
    after=st.sampled_from([".txt", ".jsonl", "/part-0", "-{n:05}-of-00009.parquet", "_{n}.bin", ".en.gz"]),
    others=st.sets(st.sampled_from(["val", "valid", "Validation", "dev", "TEST", "eval"]), min_size=1),
)
def test_names_that_differ_only_in_the_split_are_splits(before, after, others):
    paths = [before + word + after.format(n=n) for n, word in enumerate(["train", *sorted(others)])]
    found = selection.infer_splits({path: Source(fsspec.filesystem("memory"), path) for path in paths})
    assert [path for path in paths if found[path] in ("train", None)] == paths[:1]


def test_no_file_is_read_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()
    Path("d/b.jsonl").write_bytes(LINES)
    Path("d/a-latest").symlink_to("b.jsonl")
    Path("d/again").symlink_to(".")
    Path("e").symlink_to("d")
    os.link("d/b.jsonl", "d/c.jsonl")
    names = ["d", "e", "./d/b.jsonl", "d/../d/c.jsonl", f"file://{tmp_path}/d//b.jsonl", "d/*"]
    assert [each.name for each in open_inputs(names)] == [f"{tmp_path}/d/b.jsonl"]


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def arrow(file):
    with pa.ipc.new_stream(file, pa.schema({"text": pa.string()})) as writer:
        writer.write(pa.table({"text": ["a", "b"]}))


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.txt", "a")


def long_window():
    options = {zstd.CompressionParameter.window_log: 31}
    compressor = zstd.ZstdCompressor(options=options)
    return compressor.compress(LINES) + compressor.flush()


FILES = {
    "part-00000": LINES,
    "part-00001": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n"),
    "part-00002": b'{"pad": "%s", "text": "a"}\n{"text": "b"}' % (b"x" * 20000),
    "array": b'[\n {\n  "text": "a"\n },\n {"text": "b"}\n]',
    "x.jsonl?sig=a.b&expires=1": LINES,
    "x.csv.gz?download=true": gzip.compress(b"text\na\nb"),
    "x.csv-00000-of-00002": b"text\na\nb",
    "shard.gz": gzip.compress(LINES),
    "gzip": gzip.compress(LINES),
    "bz2": bz2.compress(LINES),
    "xz": lzma.compress(LINES),
    "zstd": zstd.compress(LINES),
    "RS_2023.zst": long_window(),
    "parquet": written(lambda file: pq.write_table(pa.table({"text": ["a", "b"]}), file)),
    "arrow": written(arrow),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_what_it_is(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert list(Texts(open_inputs([str(tmp_path)]))) == ["a", "b"]


def test_the_long_window_is_past_the_default_limit():
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.decompress(FILES["RS_2023.zst"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", LINES, "jsonl:PATH or text:PATH"),
        ("a.txt", b"# exported\n" + LINES, "holds JSON"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("shard-3", written(lambda file: RecordWriter(file).write(b"\n\x00")), "TFDS dataset's folder"),
        ("ids", written(lambda file: np.save(file, [1])), "flat .bin"),
        ("archive", written(zipped), "Unpack it"),
        ("00000.tokens", np.arange(99, dtype="<u2").tobytes(), "is binary"),
        ("a.txt", "word ".encode("utf-16-le") * 99, "--encoding utf-16"),
        ("noise", NOISE, "is binary"),
        ("a.png", b"", "is binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_plain_text_is_refused_in_any_encoding(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    for encoding in ("utf-8", "latin-1"):
        with pytest.raises(UserError, match=message):
            open_inputs([str(tmp_path / name)], ReadOptions(encoding=encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ['{"a": 1} is an object', "{braces}", "PAR1 is a gene", "\x1b[1mlog\x0c\0"])
def test_text_that_only_resembles_a_format_is_text(tmp_path, text, encoding):
    (tmp_path / "notes").write_text(text, encoding)
    assert list(Texts(open_inputs([str(tmp_path)], ReadOptions(encoding=encoding)))) == [text]


def test_a_prefix_names_the_format_and_changes_the_stamp(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(LINES)
    text, records = (open_inputs([f"{prefix}:{path}"])[0] for prefix in ("text", "jsonl"))
    assert (list(Texts([text])), list(Texts([records]))) == ([LINES.decode().strip()], ["a", "b"])
    assert text.stamp != records.stamp


def test_a_pipe_of_records_needs_its_format(tmp_path):
    def read(prefix):
        reading, writing = os.pipe()
        with open(reading), open(writing, "wb", buffering=0) as file:
            file.write(LINES)
            file.close()
            return list(Texts(open_inputs([f"{prefix}/dev/fd/{reading}"])))

    assert read("jsonl:") == ["a", "b"]
    with pytest.raises(UserError, match="as in jsonl:/dev/fd/"):
        read("")


@pytest.mark.parametrize(
    ("name", "what"),
    [("corpus", "prepared corpus"), ("t5", "run"), ("sweep", "sweep"), ("converted", "model")],
)
def test_what_llm_wrote_is_no_text(tmp_path, name, what):
    with pytest.raises(UserError, match=f"is a {what}, not text"):
        list(read_records([str(STORED / name)]))
    shutil.copytree(STORED / name, tmp_path / name)
    fill(tmp_path, "a.txt")
    assert chosen(tmp_path) == "a.txt"
