import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError
from llm.readers.base import ReadOptions
from llm.readers.inputs import Texts, open_inputs

LINE = st.text("aé \t\r\x0b\x0c\x1c\x85\u2028", max_size=5).map(lambda text: text.rstrip("\r"))


def aligned(folder, source, target, skip_bad=False, **options):
    (folder / "a.en").write_bytes(source)
    (folder / "a.de").write_bytes(target)
    inputs = open_inputs([str(folder / "a.en")], ReadOptions(**options), targets=[str(folder / "a.de")])
    return Texts(inputs, skip_bad)


@st.composite
def saved(draw, lines):
    end = draw(st.sampled_from(["\n", "\r\n"]))
    text = end.join(lines) + draw(st.sampled_from(["", end, end * 3, f"{end} {end}"]))
    return text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig"])))


@given(pairs=st.lists(st.tuples(LINE, LINE), min_size=1), data=st.data())
def test_nothing_shifts_aligned_files(tmp_path_factory, pairs, data):
    pairs = [*pairs, ("last", "letzte")]
    kept = [pair for pair in pairs if all(map(str.strip, pair))]
    sides = (data.draw(saved(side)) for side in zip(*pairs, strict=True))
    texts = aligned(tmp_path_factory.getbasetemp(), *sides)
    for _ in range(2):
        assert (list(texts), texts.stats.empty) == (
            [side for pair in kept for side in pair],
            len(pairs) - len(kept),
        )


def test_a_blank_last_line_is_an_empty_side(tmp_path):
    texts = aligned(tmp_path, b"a\n\n", b"x\ny\n")
    assert (list(texts), texts.stats.empty) == (["a", "x"], 1)


def test_both_files_are_read_in_the_encoding(tmp_path):
    source, target = "é\r\n上\r\n".encode("utf-16"), "ä\nö".encode("utf-16")
    assert list(aligned(tmp_path, source, target, encoding="utf-16")) == ["é", "ä", "上", "ö"]


def test_a_bad_byte_costs_both_sides_of_one_pair(tmp_path):
    with pytest.raises(UserError, match=r"a\.de:2: not utf-8"):
        list(aligned(tmp_path, b"a\nb\nc\n", b"x\ny\r\xe4\nz\n"))
    assert list(aligned(tmp_path, b"a\nb\nc\n", b"x\n\xe4\nz\n", skip_bad=True)) == [*"axcz"]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (b"a\nb\n\nc\n", b"x\ny\n", r"a\.en has 4 line.*a\.de has 2,"),
        (b"a", b"x\ny", r"a\.en has 1 line.*a\.de has 2,"),
        (b"", b"x\n", r"a\.en has 0 line.*a\.de has 1,"),
        (b"a\rb\r", b"x\ry\r", r"a\.en:1: the lines end in CR"),
        (b"a\rb\n\n", b"x\ry\n\n", r"a\.en:1: the lines end in CR"),
        (b"a\nb\n", b"x\ry\r", r"a\.de:1: the lines end in CR"),
    ],
)
def test_files_that_are_not_aligned(tmp_path, source, target, message):
    with pytest.raises(UserError, match=message):
        list(aligned(tmp_path, source, target, skip_bad=True))


def test_files_are_matched_in_order_and_each_must_align(tmp_path):
    for name, text in {"1.en": "a", "1.de": "x\n\n", "2.en": "b\n", "2.de": "y\n"}.items():
        (tmp_path / name).write_text(text)
    texts = Texts(open_inputs([f"{tmp_path}/*.en"], targets=[f"{tmp_path}/*.de"]))
    assert list(texts) == ["a", "x", "b", "y"]
    (tmp_path / "1.de").write_text("x\ny\n")
    (tmp_path / "2.de").write_text("")
    with pytest.raises(UserError, match=r"1\.en has 1 line"):
        list(texts)
