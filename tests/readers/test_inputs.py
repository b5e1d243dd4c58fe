import os
import re
import types
from pathlib import Path

import fsspec
import pytest

from llm import UserError
from llm.readers.base import ReadOptions
from llm.readers.inputs import Texts, open_inputs


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path):
    yield str(tmp_path) if request.param == "local" else f"memory://{tmp_path}"
    fsspec.filesystem("memory").store.clear()


def fill(folder, *names):
    for name in names:
        with fsspec.open(f"{folder}/{name}", "w") as file:
            file.write(name)


def found(folder, *patterns):
    root = fsspec.url_to_fs(folder)[1]
    return [each.source.path[len(root) + 1 :] for each in open_inputs([folder + each for each in patterns])]


def test_folders_and_globs_are_sorted_and_read_once(folder):
    fill(folder, "b.txt", "a.txt", "sub/c.txt", "sub/.git/d.txt", ".hidden")
    assert list(Texts(open_inputs([f"{folder}/b*", folder]))) == ["b.txt", "a.txt", "sub/c.txt"]
    for pattern in ["/", "/*", "/**", "/**/*.txt"]:
        assert found(folder, pattern) == ["a.txt", "b.txt", "sub/c.txt"]
    assert found(folder, "/sub/.git", "/.h*") == ["sub/.git/d.txt", ".hidden"]
    with pytest.raises(UserError, match="No file matches"):
        found(folder, "", "/*.jsonl")


def test_links_are_followed(tmp_path):
    fill(tmp_path, "blobs/1", "elsewhere/b.txt", "data/.keep")
    (tmp_path / "data/a.txt").symlink_to("../blobs/1")
    (tmp_path / "data/sub").symlink_to("../elsewhere")
    assert [source.size for source in open_inputs([f"file://{tmp_path}/data"])] == [7, 15]
    (tmp_path / "blobs/1").unlink()
    with pytest.raises(UserError, match=r"a\.txt is a link to a file that is not there"):
        open_inputs([f"{tmp_path}/data"])


def test_a_stamp_follows_the_contents_and_the_options(tmp_path):
    def stamp(**options):
        return open_inputs([str(tmp_path / "a.txt")], ReadOptions(**options))[0].stamp

    fill(tmp_path, "a.txt")
    first = stamp()
    assert stamp() == first != stamp(split="line")
    os.utime(tmp_path / "a.txt", (1, 1))
    assert stamp() != first
    # Stored folders hold a hash of it.
    options = "text_field=None, target_field=None, split='line', encoding='utf-8', all_fields=False"
    assert stamp(split="line") == f"a.txt 5 1000000000 Options({options})"


@pytest.mark.parametrize(
    ("name", "content"), [("a", "x\ny"), ("a.json", '["x", "y"]'), ("a.csv", "text\nx\ny")]
)
def test_a_pipe_is_opened_once(tmp_path, name, content):
    reading, writing = os.pipe()
    os.write(writing, content.encode())
    os.close(writing)
    (tmp_path / name).symlink_to(f"/dev/fd/{reading}")
    (pipe,) = open_inputs([str(tmp_path / name)], ReadOptions(split="line"))
    assert (pipe.seeks, list(Texts([pipe]))) == (False, ["x", "y"])
    os.close(reading)


def test_token_files_keep_their_places(tmp_path):
    def tokens(sources):
        assert [Path(source.path).name for source in sources] == ["a.idx", "c.bin", "c.idx"]
        return [types.SimpleNamespace(name=f"{tmp_path}/{name}") for name in ("a.bin", "c.bin")]

    fill(tmp_path, "a.idx", "b.txt", "c.bin", "c.idx", "d.txt")
    inputs = open_inputs([str(tmp_path)], tokens=tokens)
    assert [Path(each.name).name for each in inputs] == ["a.bin", "b.txt", "c.bin", "d.txt"]


@pytest.mark.parametrize(
    ("names", "targets", "options", "message"),
    [
        ("a.en", "a.de", {"split": "paragraph"}, "leave out --split paragraph"),
        ("a.en", "a.de", {"split": "file"}, "leave out --split file"),
        ("a.en", "a.de", {"target_field": "reply"}, "not both"),
        ("a.en", "a.de", {"text_field": "context"}, "drop --text-field"),
        ("a.jsonl", "a.de", {}, "a.jsonl: --target pairs the lines of text files"),
        ("a.en", "a.jsonl", {}, "a.jsonl: --target pairs the lines of text files"),
        ("tfds:c4", "a.de", {}, "tfds:c4: --target pairs the lines of text files"),
        ("a.jsonl a.en", "", {"target_field": "reply"}, "a.en: --target-field is for JSON Lines"),
        ("a.jsonl", "", {"target_field": "Text"}, "are both 'text'"),
        ("a.en", "", {"text_field": "body"}, "--text-field is for JSON Lines"),
        ("a.en a.de", "a.de", {}, "2 input file(s) and 1 of --target"),
        ("a.en", "a.en", {}, "its own --target"),
        ("a.en", "link", {}, "its own --target"),
        ("a.en", "a.fr", {}, "No file matches a.fr"),
        ("a.bin", "", {}, "Only `llm data prepare` imports"),
        ("a.tar.gz", "", {}, "cannot read .tar files"),
        ("nowhere://a", "", {}, "Cannot open nowhere://a"),
    ],
)
def test_what_is_refused_before_reading(tmp_path, monkeypatch, names, targets, options, message):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path, "a.en", "a.de", "a.jsonl", "a.bin", "a.tar.gz")
    Path("link").symlink_to("a.en")
    with pytest.raises(UserError, match=re.escape(message)):
        open_inputs(names.split(), ReadOptions(**options), targets=targets.split())
