import io
import itertools
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError
from llm.readers import base, fields, jsons, text
from tests.readers.helpers import named, read, salvage


@pytest.mark.parametrize(
    ("split", "documents"),
    [(None, ["a\n b\n\n \nc"]), ("paragraph", ["a\n b", "c"]), ("line", ["a", " b", "c"])],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gb18030"])
def test_text_files(tmp_path, split, documents, encoding):
    content = "\ufeffa\r\n b\r\n\r\n \r\nc\r\n".removeprefix("\ufeff" * ("sig" in encoding)).encode(encoding)
    assert read(tmp_path, "a.txt", content, split=split, encoding=encoding) == documents


@pytest.mark.parametrize("split", ["file", "paragraph", "line"])
@pytest.mark.parametrize("end", ["", "\n", "\r\n", "\n\n\n"])
def test_the_newlines_that_end_a_file_do_not_matter(tmp_path, split, end):
    assert read(tmp_path, "a.txt", f" a b {end}", split=split) == [" a b "]


@given(
    content=st.text("aé \r\n\u3000\x85\x0c", max_size=20),
    encoding=st.sampled_from(["utf-8", "utf-16", "gb18030"]),
    block=st.integers(1, 9),
)
def test_lines_are_those_of_python(tmp_path_factory, content, encoding, block):
    expected = io.StringIO(content, newline=None).readlines()
    groups = itertools.groupby(expected, lambda line: bool(line.strip()))
    documents = {
        "file": ["".join(expected).rstrip("\n")] if content.strip("\r\n") else [],
        "line": [line.removesuffix("\n") for line in expected if line.strip()],
        "paragraph": ["".join(group).removesuffix("\n") for filled, group in groups if filled],
    }
    with mock.patch.object(text, "BLOCK", block):
        for split in documents:
            options = {"split": split, "encoding": encoding}
            found = read(tmp_path_factory.getbasetemp(), "a.txt", content.encode(encoding), **options)
            assert found == documents[split]


@pytest.mark.parametrize(("split", "kept"), [("file", []), ("paragraph", ["a", "d"]), ("line", [*"abd"])])
@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9"), ("cp1252", b"\x81"), ("euc-jp", b"\xff")])
def test_a_bad_byte_costs_one_document(tmp_path, split, kept, encoding, bad):
    content = "a\r\n\r\nb\r\nc".encode(encoding) + bad + "\r\n\r\nd".encode(encoding)
    with pytest.raises(UserError, match=f"a.txt:4: not {encoding} text.*--encoding.*--skip-bad"):
        read(tmp_path, "a.txt", content, split=split, encoding=encoding)
    assert salvage(tmp_path, "a.txt", content, split=split, encoding=encoding) == (kept, 1)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
@pytest.mark.parametrize("split", ["file", "paragraph", "line"])
def test_a_file_whose_first_character_does_not_decode_is_not_skipped(tmp_path, name, split):
    with pytest.raises(UserError, match=f"{name}:1: not utf-8.*--encoding utf-16"):
        salvage(tmp_path, name, '"text"\n\n"b"\n'.encode("utf-16"), split=split)


def test_half_of_a_character_of_utf_16_stops_the_file(tmp_path):
    content = "a\n上\nc".encode("utf-16") + b"\0\xdc" + "\nd".encode("utf-16-le")
    with pytest.raises(UserError, match=r"a\.txt:3: not utf-16 text.*--encoding"):
        salvage(tmp_path, "a.txt", content, split="line", encoding="utf-16")


@pytest.mark.parametrize("encoding", ["utf-9", "base64"])
def test_an_unknown_encoding(tmp_path, encoding):
    with pytest.raises(UserError, match=f"Unknown --encoding {encoding}"):
        read(tmp_path, "a.txt", "a", encoding=encoding)


@pytest.mark.parametrize(
    ("name", "form", "piece", "split"),
    [
        ("a.txt", "{}", "é", "file"),
        ("a.txt", "{}", "é\n", "file"),
        ("a.txt", "{}", "é\n", "paragraph"),
        ("a.txt", "{}", "é", "line"),
        ("a.jsonl", json.dumps({"text": "{}"}), "é", None),
        ("a.json", json.dumps([{"text": "{}"}]), "é", None),
        ("a.csv", 'id,text\n1,"{}"', "é\n", None),
    ],
    ids=named,
)
def test_the_limit_is_on_characters(tmp_path, monkeypatch, name, form, piece, split):
    for module in (base, fields, jsons, text):
        monkeypatch.setattr(module, "MAX_DOCUMENT", 100)
    monkeypatch.setattr(text, "BLOCK", 7)
    fits, too_long = ((piece * 100)[:size] + "." for size in (80, 100))
    assert read(tmp_path, name, form.replace("{}", fits), split=split) == [fits]
    with pytest.raises(UserError, match=rf"{name}:\d: .*passes 100 characters"):
        salvage(tmp_path, name, form.replace("{}", too_long), split=split)
