import gzip
import io
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.readers import parquet, text
from llm.readers.base import BadRecord
from llm.readers.parts import Partition
from tests.readers.helpers import named, opened

PIECES = [b"\n", b"\r", b"\r\n", b" ", b"a", "é".encode(), "\u3000".encode(), "\ufeff".encode(), b"\xe9"]
RECORDS = [b'{"body": "a"}\n', b'{"text": "b"}\n', b'"c"\n', b"{"]


def outcomes(file, start=0):
    found = []
    for record in file.records(start):
        try:
            found.append((record.offset, record.load().text))
        except BadRecord as error:
            found.append((record.offset, str(error)))
    return found


def check_tails(file, starts):
    whole = outcomes(file)
    offsets = [offset for offset, _ in whole]
    assert file.seeks
    assert offsets == sorted(offsets)
    assert max(offsets, default=0) <= file.size
    for start in starts:
        assert outcomes(file, start) == [outcome for outcome in whole if outcome[0] >= start]


@given(
    pieces=st.lists(st.sampled_from(PIECES), min_size=1, max_size=14),
    split=st.sampled_from(["line", "paragraph"]),
    block=st.integers(1, 9),
    data=st.data(),
)
def test_text_from_any_offset_is_the_tail(tmp_path_factory, pieces, split, block, data):
    file = opened(tmp_path_factory.getbasetemp(), "a.txt", b" " + b"".join(pieces), split=split)
    with mock.patch.object(text, "BLOCK", block):
        check_tails(file, data.draw(st.permutations(range(file.size + 2))))


@given(first=st.sampled_from(RECORDS[:3]), pieces=st.lists(st.sampled_from(PIECES + RECORDS), max_size=8))
def test_json_lines_from_any_offset_are_the_tail(tmp_path_factory, first, pieces):
    file = opened(tmp_path_factory.getbasetemp(), "a.jsonl", b"".join([b"broken\n", first, *pieces]))
    check_tails(file, range(file.size + 2))


def saved(groups):
    file = io.BytesIO()
    with pq.ParquetWriter(file, pa.schema({"text": pa.string()})) as writer:
        for texts in groups:
            writer.write_table(pa.table({"text": pa.array(texts, pa.string())}))
    return file.getvalue()


@given(sizes=st.lists(st.integers(0, 9), max_size=4), data=st.data())
def test_parquet_from_any_offset_is_the_tail(tmp_path_factory, sizes, data):
    groups = [[f"{group} {row}" for row in range(size)] for group, size in enumerate(sizes)]
    file = opened(tmp_path_factory.getbasetemp(), "a.parquet", saved(groups))
    near = [offset + step for offset, _ in outcomes(file) for step in (0, 1)]
    with mock.patch.object(parquet, "_BATCH_ROWS", 2):
        check_tails(file, data.draw(st.lists(st.sampled_from([*near, file.size]), max_size=4)))


def test_a_worker_decodes_a_large_row_group_once(tmp_path):
    file = opened(tmp_path, "a.parquet", saved([[str(n) for n in range(5000)]]))
    with mock.patch.object(
        pq.ParquetFile, "iter_batches", autospec=True, side_effect=pq.ParquetFile.iter_batches
    ) as passes:
        parts = [
            [record.load().text for record in part] for part in Partition([file], file.size // 10).parts(1, 2)
        ]
    texts = [text for part in parts for text in part]
    assert len(parts) >= 5 and passes.call_count == 1
    assert 2400 < len(texts) < 2600 and texts == [str(n) for n in range(5000 - len(texts), 5000)]


def test_a_worker_counts_lines_once_however_many_are_bad(tmp_path):
    file = opened(tmp_path, "a.txt", b"a\xe9\n" * 100, split="line")
    with mock.patch.object(text, "count_line_ends", side_effect=text.count_line_ends) as counted:
        for part in Partition([file], 30).parts(1, 2):
            for number, record in enumerate(part, 10 * part.byte_range + 1):
                with pytest.raises(BadRecord, match=f"a.txt:{number}: not utf-8"):
                    record.load()
    assert number == 100
    assert sum(len(call.args[0]) for call in counted.call_args_list) < file.size


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", b"a\n", {}),
        ("a.txt", "a\n".encode("utf-16"), {"split": "line", "encoding": "utf-16"}),
        ("a.txt", b"a\n", {"split": "line", "encoding": "cp1252"}),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}'), {}),
        ("a.jsonl", b'[\n{"text": "a"}\n]', {}),
        ("a.jsonl", b'{\n"text": "a"\n}', {}),
    ],
    ids=named,
)
def test_what_must_be_read_from_its_start(tmp_path, name, content, options):
    assert not opened(tmp_path, name, content, **options).seeks
