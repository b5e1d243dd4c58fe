import gzip
import io
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llm import UserError
from llm.readers import parquet
from llm.readers.inputs import Texts
from tests.readers.helpers import opened, read, salvage

ROWS = [{"id": n, "Text": f"é {n}\r\n", "t": {"en": "a", "de": str(n)}, "tags": ["x"]} for n in range(7)]
TABLE = pa.Table.from_pylist(ROWS)
NAMES = ["a.parquet", "A.PARQUET.GZ", "stream.arrow", "stream.arrow.gz", "file.arrow", "file.feather.gz"]


def saved(name, table=TABLE):
    file = io.BytesIO()
    if "parquet" in name.lower():
        pq.write_table(table, file, row_group_size=3)
    else:
        with (pa.ipc.new_stream if "stream" in name else pa.ipc.new_file)(file, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    return gzip.compress(file.getvalue()) if name.lower().endswith(".gz") else file.getvalue()


@pytest.mark.parametrize("name", NAMES)
def test_documents_have_the_whole_row(tmp_path, monkeypatch, name):
    monkeypatch.setattr(parquet, "_BATCH_ROWS", 2)
    documents = [record.load() for record in opened(tmp_path, name, saved(name), all_fields=True).records()]
    assert [document.text for document in documents] == [row["Text"] for row in ROWS]
    assert [pickle.loads(pickle.dumps(document.fields)) for document in documents[::-1]] == ROWS[::-1]
    assert read(tmp_path, name, saved(name), text_field="t.en", target_field="t.de")[:4] == [*"a0a1"]


@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow"])
@pytest.mark.parametrize(
    "kind",
    [pa.large_string(), pa.binary(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())],
    ids=str,
)
def test_an_only_column_of_any_kind_of_string(tmp_path, name, kind):
    table = pa.table({"body": pa.array([None, "é", ""], kind)})
    texts = Texts([opened(tmp_path, name, saved(name, table))])
    assert (list(texts), texts.stats.empty) == (["é"], 2)


@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow"])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"id": [1], "body": ["a"]}, r"no field 'text' among \['id', 'body'\].*--text-field"),
        ({"text": [None, ["a"]]}, "'text' holds a list"),
    ],
)
def test_a_wrong_column_is_not_skipped(tmp_path, name, table, message):
    with pytest.raises(UserError, match=f"{name}: {message}"):
        salvage(tmp_path, name, saved(name, pa.table(table)))


@pytest.mark.parametrize("kind", [pa.binary(), pa.string()], ids=str)
def test_a_bad_byte_names_its_row(tmp_path, kind):
    content = saved("a.parquet", pa.table({"text": pa.array([b"a"] * 4 + [b"\xe9"]).view(kind)}))
    with pytest.raises(UserError, match=r"(?i)a.parquet, row 5: .*not utf-8"):
        read(tmp_path, "a.parquet", content)
    assert salvage(tmp_path, "a.parquet", content) == (["a"] * 4, 1)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("end", [0, 3, -30])
def test_a_file_that_was_cut_short(tmp_path, name, end):
    with pytest.raises(UserError, match=f"{name}: .*cut short"):
        salvage(tmp_path, name, saved(name)[:end])


def test_a_column_is_not_decoded_unless_it_is_used(tmp_path):
    content = bytearray(saved("a.parquet"))
    start = pq.read_metadata(io.BytesIO(content)).row_group(0).column(0).dictionary_page_offset
    content[start : start + 8] = b"\xff" * 8
    assert read(tmp_path, "a.parquet", content) == [row["Text"] for row in ROWS]
    with pytest.raises(UserError, match="damaged"):
        read(tmp_path, "a.parquet", content, all_fields=True)
