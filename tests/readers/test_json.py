import bz2
import gzip
import json
import lzma
from unittest import mock

import pytest
from fsspec.compression import zstd
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError
from llm.readers import jsons, text
from llm.readers.inputs import Texts
from tests.readers.helpers import named, opened, read, salvage

TEXTS = ["First, é.", '  two\r\n"lines\u2028\x85 ]}\\', "三"]
RECORDS = [{"id": 1, "text": text} for text in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CLEAN = LINES.encode()
PRETTY = json.dumps(RECORDS, indent=2)
VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"\\[]{},\né', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('k"]', max_size=2), inner, max_size=3)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.jsonl", CLEAN),
        ("bom.jsonl", LINES.encode("utf-8-sig")),
        ("joined.jsonl", LINES.replace("\n", "\n\ufeff")),
        ("crlf.jsonl", CLEAN.replace(b"\n", b"\r\n")),
        ("cr.jsonl", CLEAN.replace(b"\n", b"\r")),
        ("blank.ndjson", b"\n" + CLEAN.replace(b"\n", b"\n \n")),
        ("unended.json", CLEAN.rstrip()),
        ("case.JSONL", CLEAN.replace(b'"text"', b'"Text"')),
        ("nan.jsonl", CLEAN.replace(b": 1,", b": NaN,")),
        ("half.jsonl", CLEAN.replace(b": 1,", b': "\\ud83d",')),
        ("only.jsonl", CLEAN.replace(b'"id": 1, "text"', b'"body"')),
        ("strings.jsonl", "\n".join(map(json.dumps, TEXTS))),
        ("a.jsonl.gz", gzip.compress(CLEAN, mtime=0)),
        ("A.JSONL.GZ", gzip.compress(CLEAN, mtime=0)),
        ("frames.jsonl.zst", zstd.compress(CLEAN[:40]) + zstd.compress(CLEAN[40:])),
        ("a.jsonl.bz2", bz2.compress(CLEAN)),
        ("a.jsonl.xz", lzma.compress(CLEAN)),
        ("odd [1].jsonl", CLEAN),
        ("array.json", json.dumps(RECORDS)),
        ("array.jsonl", "\ufeff\n" + PRETTY.replace("\n", "\r\n")),
        ("array.json.gz", gzip.compress(PRETTY.encode())),
        ("comma.json", PRETTY[:-2] + ",\n]"),
        ("python.json", json.dumps([{"n": [float("nan"), 2**70], **record} for record in RECORDS])),
        ("strings.json", json.dumps(TEXTS, indent=1)),
        ("jq.jsonl", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
    ],
    ids=named,
)
def test_json_as_people_save_it(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-16", "shift_jis", "iso2022_jp"])
@pytest.mark.parametrize("form", ["[{0},\n{0}]", "{0}\n{0}"])
def test_other_encodings(tmp_path, encoding, form):
    content = form.format('{"text": "マ表"}').encode(encoding)  # in Shift JIS, they end in } and \
    assert read(tmp_path, "a.json", content, encoding=encoding) == ["マ表"] * 2


@given(
    extras=st.lists(VALUES, min_size=1, max_size=4),
    indent=st.sampled_from([None, 0, 2]),
    array=st.booleans(),
    block=st.integers(1, 30),
)
def test_any_layout_gives_what_was_dumped(tmp_path_factory, extras, indent, array, block):
    records = [{"extra": extra, "text": repr(extra)} for extra in extras]
    content = "\n".join(json.dumps(value, indent=indent) for value in ([records] if array else records))
    with mock.patch.object(text, "BLOCK", block):
        file = opened(tmp_path_factory.getbasetemp(), "a.json", content)
        found = [(content[record.offset], record.load().fields) for record in file.records()]
    assert found == [("{", record) for record in records]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not JSON"),
        (b'{"body": "x", "id": 2}', r"no field 'text' among \['body', 'id'\]"),
        (b'{"body": "x"}', "no field 'text'"),
        (b'{"text": 5}', "'text' holds"),
        (b'{"text": "\\ud83d"}', ".* half of a character"),
        (b'{"text": "\xe9"}', "not utf-8.*--encoding"),
        (b'["a"]', "expected one object"),
        (b'"a"', "expected one object"),
        (b"[" * 200_000, ".*nested"),
    ],
    ids=named,
)
def test_a_bad_line_is_named_or_skipped(tmp_path, line, message):
    content = CLEAN + line + b"\n" + CLEAN
    with pytest.raises(UserError, match=f"a.jsonl:4: {message}.*--skip-bad"):
        read(tmp_path, "a.jsonl", content)
    assert salvage(tmp_path, "a.jsonl", content) == (TEXTS * 2, 1)


@pytest.mark.parametrize("line", [b'{"text": "cut', b"{", b"A title", b'ext": "a"}'])
def test_a_broken_first_line_is_one_bad_record(tmp_path, line):
    assert salvage(tmp_path, "a.jsonl", line + b"\n" + CLEAN) == (TEXTS, 1)


def test_a_member_of_an_array_with_a_bad_byte_is_named_or_skipped(tmp_path):
    content = PRETTY.encode().replace(b"First", b"\xe9")
    with pytest.raises(UserError, match=r"a\.json:4: not utf-8.*--skip-bad"):
        read(tmp_path, "a.json", content)
    assert salvage(tmp_path, "a.json", content) == (TEXTS[1:], 1)


def test_a_long_member_is_parsed_in_linear_time(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 100)
    with mock.patch.object(
        json.JSONDecoder, "raw_decode", autospec=True, side_effect=json.JSONDecoder.raw_decode
    ) as parsed:
        assert read(tmp_path, "a.json", json.dumps(["x" * 10**6])) == ["x" * 10**6]
    assert sum(len(call.args[1]) for call in parsed.call_args_list) < 4 * 10**6


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            '\n{"body": "x", "id": "2"}',
            r"a.jsonl:2: no field 'text' among \['body', 'id'\].*--text-f",
        ),
        ("a.jsonl", '{"id": "a"}\n{"id": "b", "text": "x"}', "a.jsonl:2: the first record has one field"),
        ("a.jsonl", '{"id": 1}', r"a.jsonl:1: no field 'text' among \['id'\]"),
        ("a.jsonl", '{"text": ["x"]}', "a.jsonl:1: 'text' holds a list"),
        (
            "a.json",
            '{\n"version": 1,\n"data": []\n}',
            r"a.json:1: no field 'text' among \['version', 'data'\]",
        ),
        ("a.jsonl", '["a", "b"]\n["c", "d"]', "a.jsonl:2: more follows the array's end"),
        ("a.jsonl", '["a", "b"]\nc', "a.jsonl:2: more follows the array's end"),
        ("a.json", PRETTY[:-2], "a.json:13: .*cut short"),
        ("a.json", PRETTY.replace('First, \\u00e9."', "First"), "a.json:4: not JSON.*Mend it"),
        ("a.json", PRETTY.replace('"text": "First', 'text: "First'), "a.json:4: not JSON.*Mend it"),
        ("a.json", PRETTY[: PRETTY.index("First")], "a.json:4: .*cut short"),
        ("a.json", "[" * 200_000, "a.json:1: .*too deeply nested"),
        ("a.jsonl.gz", gzip.compress(CLEAN, mtime=0)[:-12], "a.jsonl.gz:3: .*cut short"),
        ("a.jsonl.zst", zstd.compress(CLEAN)[:-5], "cut short"),
        ("a.jsonl.zst", CLEAN, "a.jsonl.zst:1: .*damaged"),
        ("a.jsonl.bz2", CLEAN, "a.jsonl.bz2:1: .*damaged"),
        ("a.jsonl", LINES.encode("utf-16"), "a.jsonl:1: not utf-8.*--encoding utf-16"),
    ],
    ids=named,
)
def test_a_fault_of_the_whole_file_is_not_skipped(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        salvage(tmp_path, name, content)


def test_empty_documents_are_counted_on_each_pass(tmp_path):
    texts = Texts([opened(tmp_path, "a.jsonl", '{"text": ""}\n{"text": null}\nnull\n{"text": " "}\n')])
    for _ in range(2):
        assert (list(texts), texts.stats.empty) == ([" "], 3)


def test_a_large_record_is_parsed_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(jsons, "_ORJSON_LIMIT", 10)
    assert read(tmp_path, "a.jsonl", CLEAN) == TEXTS


def test_fields_may_be_nested_and_empty_sides_are_counted(tmp_path):
    records = [
        {"t": {"en": "a", "de": "x\ny"}},
        {"t": {"en": "nested", "de": "z"}, "t.en": "flat"},
        {"T": {"EN": "b", "de": "w"}},
        *({"t": sides} for sides in [None, {"en": "c", "de": None}, {"en": " \n", "de": "v"}]),
    ]
    content = "\n".join(map(json.dumps, records))
    texts = Texts([opened(tmp_path, "a.jsonl", content, text_field="t.en", target_field="t.de")])
    assert (list(texts), texts.stats.empty) == (["a", "x\ny", "flat", "z", "b", "w"], 3)


@pytest.mark.parametrize(
    ("target_field", "message"),
    [
        ("reply", r"no field 'reply' among \['q', 't', 'n'\]; pick one with --target-field"),
        ("t.fr", r"no field 't.fr' among \['t.de'\]"),
        ("q.de", "no field 'q.de'"),
        ("t", r"'t' holds an object.*\['t.de'\] with --target-field"),
        ("n", "'n' holds a list, not text; see --target-field"),
    ],
)
def test_a_bad_field_names_its_line_and_option(tmp_path, target_field, message):
    content = json.dumps({"q": "a", "t": {"de": "x"}, "n": ["y"]})
    with pytest.raises(UserError, match=f"a.jsonl:1: {message}"):
        salvage(tmp_path, "a.jsonl", content, text_field="q", target_field=target_field)
