import csv
import gzip
import io
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError
from llm.readers import csvs, text
from llm.readers.inputs import read_records
from tests.readers.helpers import named, opened, read, salvage

TEXTS = ["One, two; three", 'She said "no".\n\nThen\tleft.', "é 三"]
ROWS = [["id", "text", "score"], *([str(n), text, "0,5"] for n, text in enumerate(TEXTS))]


def written(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return file.getvalue()


CLEAN = written(ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("windows.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("mac.csv", CLEAN.replace("\n", "\r")),
        ("unended.csv", CLEAN.rstrip()),
        ("case.csv", CLEAN.replace("text", " Text ")),
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
        ("semicolons.csv", written(ROWS, delimiter=";")),
        ("tabs.csv", written(ROWS, delimiter="\t")),
        ("tabs.tsv", written(ROWS, delimiter="\t")),
        ("commas.tsv", CLEAN),
        ("quoted.tsv", written(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL)),
        ("stated.csv", "sep=:\n" + written(ROWS, delimiter=":")),
        ("title.csv", "Reviews, 2024\n\n" + CLEAN),
        ("padded title.csv", "Reviews;;\n;;\n" + written(ROWS, delimiter=";")),
        ("title like a name.csv", "Text\n" + CLEAN),
        ("empty rows.csv", written([[], ROWS[0], ["", "", ""], *ROWS[1:], [], [" "]])),
        ("padded.csv", written([*row, "", ""] for row in ROWS)),
        ("joined.csv", written(ROWS[:2]) + "\ufeff" + written([ROWS[0], *ROWS[2:]])),
        ("spaces.csv", CLEAN.replace(',"', ', "')),
        ("aligned.csv", CLEAN.replace('",', '"  ,').replace('5"\n', '5" \n')),
        ("padded title like a name.csv", "Text,,\n" + CLEAN),
        ("typed.csv", CLEAN.replace(',"', ', "').replace(",é", ", é").replace(",text,", ", text, ")),
        ("typed.tsv", written(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL).replace('"\t"', '"\t "')),
        ("two headers.csv", "About,,Values\n" + CLEAN),
        ("one column.csv", written(row[1:2] for row in ROWS)),
        ("one other column.csv", written([["sentence"], *([text] for text in TEXTS)])),
        ("one column.tsv", written((row[1:2] for row in ROWS), delimiter="\t")),
        ("one with a title.csv", "My notes\n" + written((row[1:2] for row in ROWS), delimiter=";")),
    ],
    ids=named,
)
def test_tables_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


@given(
    rows=st.lists(st.lists(st.text('a",;\t\n é', max_size=6), min_size=2, max_size=2), max_size=5),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_python_writes_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    rows = [["id", "text", "label"], *([str(n), *row] for n, row in enumerate(rows))]
    content = written(rows, delimiter=delimiter, quoting=quoting)
    records = opened(tmp_path_factory.getbasetemp(), "a.csv", content).records()
    assert [record.load().fields for record in records] == [
        dict(zip(rows[0], row, strict=True)) for row in rows[1:]
    ]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Never closed', "b", "c"],
        ['"Opened here', "b", 'closed by chance"'],
        ['"Hello" he said', '"Whole"', 'a 5" disk'],
        ["plain"] * 50 + ['"Late', "b"],
        ['"Alone in the sample', *["plain"] * 50, 'closed by chance"'],
    ],
)
def test_a_quote_is_text_in_a_tsv_that_does_not_quote(tmp_path, monkeypatch, texts):
    monkeypatch.setattr(csvs, "_SAMPLE_BYTES", 100)
    assert read(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == texts


def test_a_quoted_cell_may_outlast_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(csvs, "_SAMPLE_BYTES", 100)
    texts = ["line\n" * 100, "b"]
    content = written([["id", "text"], *enumerate(texts)], delimiter="\t")
    assert read(tmp_path, "a.tsv", content) == texts
    content = written([["a", 0], *([text, 1] for text in texts)])
    assert read(tmp_path, "a.csv", content, text_field="1") == ["a", *texts]


def test_quotes_that_never_close_take_linear_time(tmp_path):
    """Each line closes the quote of the one above, and opens another."""
    with mock.patch.object(csvs, "with_lf", side_effect=text.with_lf) as parsed:
        assert salvage(tmp_path, "a.csv", "id,text\n" + 'x","y\n' * 500) == ([], 500)
    assert parsed.call_count < 20 * 500


def test_a_long_cell(tmp_path):
    text = 'word "and" more\n' * 20_000
    assert read(tmp_path, "a.csv", written([["id", "text"], [1, text], [2, "b"]])) == [text, "b"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'2,"never closed,1', "a cell starts with a quote"),
        (b'2,"Hello" he said,1', "a cell starts with a quote"),
        (b"2,one, two,1", "4 cell.*has 3"),
        (b"2,short", "2 cell.*has 3"),
        (b"2,\xe9,1", "not utf-8.*--encoding"),
    ],
    ids=named,
)
@pytest.mark.parametrize("last", ["d", "d,\ne"])
def test_a_bad_row_is_named_or_skipped_alone(tmp_path, row, message, last):
    content = b'id,text,n\n1,"a\nb",1\n' + row + b"\n3,c,1\n" + written([[4, last, 1]]).encode()
    with pytest.raises(UserError, match=f"a.csv:4: {message}.*--skip-bad"):
        read(tmp_path, "a.csv", content)
    assert salvage(tmp_path, "a.csv", content) == (["a\nb", "c", last], 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,body\n1,a\n", r"a.csv:1: no field 'text' among \['id', 'body'\].*--text-field"),
        ("Reviews\nid;body\n1;a\n2;b\n", r"a.csv:2: no field 'text' among \['id', 'body'\]"),
        ("body,kind\na,image\nb,text\nc,text\n", "a.csv:1: no field 'text'"),
        (",body,kind\n0,a,text\n1,b,text\n", "a.csv:1: no field 'text'"),
        ('id,body\n1,"a\ntext\nb"\n', "a.csv:1: no field 'text'"),
        ("A first sentence\nA second\n", "no header.*--text-field 1"),
        ("hello\nworld\nagain\n", r"a.csv:1: \['hello'\] may be the header or the first record"),
        ("hello\nworld\ntext\nagain\n", "a.csv:1: .*may be the header or the first record"),
        ("Thanks\nA longer sentence.\n", "a.csv:1: .*may be the header or the first record"),
        ("A cat sleeps here.,text\nA dog,image\nA bird,text\n", "a.csv:1: no field 'text'"),
        ("text,text\na,b\n", "a.csv:1: two columns are called 'text'"),
        (b"caf\xe9,text\na,b\n", "a.csv:1: not utf-8"),
    ],
    ids=named,
)
def test_a_header_that_is_not_clear_is_not_skipped(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        salvage(tmp_path, "a.csv", content)


def test_columns_without_a_header_have_numbers(tmp_path):
    assert read(tmp_path, "a.csv", written(ROWS[1:], delimiter=";"), text_field="2") == TEXTS
    assert read(tmp_path, "a.csv", "a,x,1\nb,y,2\n", text_field="2", target_field="1") == [*"xayb"]
    assert read(tmp_path, "a.csv", "A first\nA second, too\nA third", text_field="1")[1] == "A second, too"
    assert read(tmp_path, "a.csv", "a, x\nb, y\n", text_field="2") == [" x", " y"]
    assert read(tmp_path, "a.csv", ",0,1\n0,a,x\n", text_field="1") == ["x"]
    assert read(tmp_path, "a.csv", "0\nx\n", text_field="0") == ["x"]
    assert read(tmp_path, "a.csv", "2023,2024\na,x\n", text_field="2024") == ["x"]


def test_either_answer_settles_whether_a_row_is_the_header(tmp_path):
    assert read(tmp_path, "a.csv", "hello\nworld\n", text_field="hello") == ["world"]
    assert read(tmp_path, "a.csv", "hello\nworld\n", text_field="1") == ["hello", "world"]
    assert read(tmp_path, "a.csv", "Words\ntext\nworld\n", text_field="text") == ["world"]


def records(folder, content, name="a.csv", **options):
    (folder / name).write_text(content)
    return [entry.fields for entry in read_records([str(folder / name)], **options)]


@pytest.mark.parametrize(
    ("content", "options", "first"),
    [
        ("review,mood\nGood,up\n", {}, {"review": "Good", "mood": "up"}),
        ("phrase,stars\nGood,5\n", {}, {"phrase": "Good", "stars": "5"}),
        ("phrase,mood\n" + "Good,up\nBad,down\n" * 4, {}, {"phrase": "Good", "mood": "up"}),
        ("Good,up\nBad,down\nFine,up\n", {}, {"1": "Good", "2": "up"}),
        ("Who is it?,question\nGo!,order\nWhy?,question\n", {}, {"1": "Who is it?", "2": "question"}),
        ("cat,Katze\ndog,Hund\n", {"expected": ["1"]}, {"1": "cat", "2": "Katze"}),
        ("cat,Katze\ndog,Hund\n", {"header": False}, {"1": "cat", "2": "Katze"}),
        ("cat,Katze\ndog,Hund\n", {"header": True}, {"cat": "dog", "Katze": "Hund"}),
        ("cat,Katze\ndog,Hund\n", {"expected": ["katze"]}, {"cat": "dog", "Katze": "Hund"}),
    ],
)
def test_the_first_record_of_a_table_whose_fields_are_not_known(tmp_path, content, options, first):
    assert records(tmp_path, content, **options)[0] == first


@pytest.mark.parametrize("content", ["cat,Katze\ndog,Hund\n", "hello\nworld\n"])
def test_a_first_row_that_may_be_a_record_is_asked_about(tmp_path, content):
    with pytest.raises(UserError, match=r"a\.csv:1: .*may be the header or the first record"):
        records(tmp_path, content)


def test_blank_rows_can_be_kept(tmp_path):
    blank, filled = {"id": "", "text": ""}, {"id": "1", "text": "a"}
    assert records(tmp_path, "\nid,text\n,\n\n1,a\n") == [filled]
    assert records(tmp_path, "\nid,text\n,\n\n1,a\n", keep_empty=True) == [blank, blank, filled]
    assert records(tmp_path, "\na\n", header=False, keep_empty=True) == [{"1": ""}, {"1": "a"}]
    assert records(tmp_path, "\na\n", "a.txt", keep_empty=True) == [{"text": ""}, {"text": "a"}]
    assert records(tmp_path, '{"text": ""}\n\n', "a.jsonl", keep_empty=True) == [{"text": ""}]


def test_rows_above_the_header_are_not_dropped_in_silence(tmp_path, caplog):
    read(tmp_path, "a.csv", "Reviews\nby me\n\n" + CLEAN)
    assert "a.csv:4 is the header; left out 2 row(s)" in caplog.text


def test_half_of_a_character_is_no_separator(tmp_path):
    assert read(tmp_path, "a.csv", "id|text\n1|ポ\n".encode("shift_jis"), encoding="shift_jis") == ["ポ"]


@pytest.mark.parametrize("content", ["", "\n,,\n", "id,text\n"])
def test_a_table_may_be_empty(tmp_path, content):
    assert read(tmp_path, "a.csv", content) == []
