"""Token files, written here with struct and NumPy alone."""

import gzip
import io
import itertools
import pickle
import struct
import tracemalloc
import zipfile
from unittest import mock

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm.errors import UserError
from llm.readers import tokens
from llm.readers.base import ReadStats
from llm.readers.inputs import open_inputs
from llm.readers.parts import Partition
from llm.tokenizer import load_tokenizer
from llm.tokenizer.base import Bytes
from tests.helpers import stories

CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "f8": 6, "f4": 7, "u2": 8, "u4": 9, "u8": 10}
BYTES = Bytes()
EOS = BYTES.eos
TEXTS = [*stories(20, 0), "naïve 你好 </s>"]
IDS = [list(text.encode()) for text in TEXTS]


class Wide(Bytes):
    """Bytes, with the size and the separators of another tokenizer."""

    def __init__(self, vocab_size, eos, bos=None):
        self.vocab_size, self.eos = vocab_size, eos
        self.special_tokens = {"<|end_of_text|>": eos} | ({"<|begin_of_text|>": bos} if bos else {})


GPT2, LLAMA3 = Wide(50257, 50256), Wide(128256, 128001, 128000)


def megatron(prefix, documents, kind="u2", firsts=None, fairseq=False):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * int(kind[1])
    firsts = np.array(firsts or [0, *itertools.accumulate(map(len, documents))], "<i8")
    index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, CODES[kind], len(sequences))
    arrays = lengths.tobytes() + pointers.tobytes()
    index += arrays if fairseq else struct.pack("<Q", len(firsts)) + arrays + firsts.tobytes()
    prefix.with_suffix(".idx").write_bytes(index)
    return flat(prefix.with_suffix(".bin"), itertools.chain(*sequences), kind)


def flat(path, ids, kind="u2"):
    path.write_bytes(np.array(list(ids), f"<{kind}").tobytes())
    return path


def llmc(path, ids, magic=20240520, version=1, kind="u2"):
    header = struct.pack("<256i", magic, version, len(ids), *[0] * 253)
    path.write_bytes(header + np.array(ids, f"<{kind}").tobytes())
    return path


def joined(before=(), after=(), documents=IDS):
    return [i for ids in documents for i in (*before, *ids, *after)]


def opened(*names, tokenizer=BYTES, token_type=None, trust=False):
    return open_inputs(
        [*map(str, names)], tokens=lambda found: tokens.open_token_files(found, tokenizer, token_type, trust)
    )


def read(*names, **options):
    """Each record's ids, those of the empty ones too."""
    return [record.load().ids.tolist() for each in opened(*names, **options) for record in each.records()]


@pytest.mark.parametrize("kind", [kind for kind in CODES if kind[0] != "f"])
@pytest.mark.parametrize("fairseq", [False, True])
def test_megatron_in_every_integer_type(tmp_path, kind, fairseq):
    documents = [[1, 2, 127], [min(np.iinfo(kind).max, 128255)], [0, 5]]
    path = megatron(tmp_path / "web", [[ids] for ids in documents], kind, fairseq=fairseq)
    assert read(path, tokenizer=LLAMA3) == documents


@pytest.mark.parametrize("end", [[], [EOS]])
def test_a_pair_is_read_once_by_any_name_and_its_sentences_are_joined(tmp_path, end):
    path = megatron(tmp_path / "web", [[ids[:4], ids[4:9], ids[9:] + end] for ids in IDS])
    index = path.with_suffix(".idx")
    for names in ([path], [index], [index, path], [tmp_path], [tmp_path / "web.*"], [tmp_path / "web"]):
        assert read(*names) == IDS
    path.rename(tmp_path / "WEB.BIN")
    index.rename(tmp_path / "WEB.IDX")
    (source,) = pickle.loads(pickle.dumps(opened(tmp_path / "WEB.IDX")))
    assert [record.load().text for record in source.records()] == TEXTS


def test_only_documents_that_are_empty_count_as_empty(tmp_path):
    documents = [[[1, EOS]], [[EOS]], [], [[2, EOS, 3]], [[EOS, 4, EOS]], [[]]]
    assert read(megatron(tmp_path / "web", documents)) == [[1], [], [], [2], [3], [4], []]
    path = flat(tmp_path / "flat.bin", [EOS, 1, EOS, EOS, 2, EOS])
    assert read(path, token_type="uint16") == [[1], [], [2]]
    assert read(megatron(tmp_path / "none", [])) == read(flat(path, [])) == read(llmc(path, [])) == []


@pytest.mark.parametrize(("firsts", "expected"), [([0], [[1], [2], [3], [4]]), ([0, 2], [[1, 2], [3], [4]])])
def test_sequences_past_the_listed_documents_are_kept(tmp_path, firsts, expected):
    assert read(megatron(tmp_path / "web", [[[1], [2], [3], [4]]], firsts=firsts)) == expected


@pytest.mark.parametrize(
    ("tokenizer", "kind"), [(GPT2, "u2"), (GPT2, "u4"), (GPT2, "i8"), (LLAMA3, "u4"), (BYTES, "u2")]
)
def test_a_flat_file_shows_its_type(tmp_path, tokenizer, kind):
    path = flat(tmp_path / "train.bin", joined(after=[tokenizer.eos]), kind)
    assert read(path, tokenizer=tokenizer) == IDS
    assert read(path, tokenizer=tokenizer, token_type=np.dtype(kind).name.upper()) == IDS


def test_llmc_files_and_start_of_text_ids(tmp_path, workspace):
    path = tmp_path / "shard.bin"
    assert read(llmc(path, joined([50256])), tokenizer=GPT2) == IDS
    assert read(llmc(path, joined([50256])[3:]), tokenizer=GPT2) == [IDS[0][2:], *IDS[1:]]
    assert read(llmc(path, joined([128000]), 20240801, 7, "u4"), tokenizer=LLAMA3) == IDS
    assert read(llmc(path, joined([EOS]))) == IDS
    ours = load_tokenizer(str(workspace / "tokenizer.model"))
    documents = [ours.encode(text).tolist() for text in TEXTS]
    assert read(flat(path, joined(ours.opening, [ours.eos], documents)), tokenizer=ours) == documents


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("write", "tokenizer", "token_type", "message"),
    [
        (lambda p: flat(p, joined(), "u4"), GPT2, "uint16", "holds uint32 ids.*--token-type uint32"),
        (lambda p: flat(p, joined()), GPT2, "uint32", "token 0 has the id|no whole number"),
        (lambda p: flat(p, [7, 0, 9, 0]), GPT2, None, "does not show the type.*--token-type"),
        (lambda p: flat(p, joined()), LLAMA3, None, "no uint16 or uint32 ids of this tokenizer"),
        (lambda p: flat(p, joined([50256])), BYTES, None, "no uint16 or uint32 ids.*366"),
        (lambda p: p.write_text("Only some text. " * 9), GPT2, None, "does not show the type"),
        (
            lambda p: p.write_bytes(flat(p, joined()).read_bytes()[:-1]),
            GPT2,
            None,
            "no whole number of uint16",
        ),
        (lambda p: p.write_bytes(zipped()), GPT2, "uint16", "such as a PyTorch model"),
        (lambda p: p.write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2)), GPT2, None, "is a PyTorch model"),
        (lambda p: p.write_bytes(llmc(p, [1, 2]).read_bytes()[:-2]), GPT2, None, "1,026 bytes.*1,028"),
        (lambda p: p.write_bytes(llmc(p, [1, 2]).read_bytes()[:100]), GPT2, None, "100 bytes.*1,028"),
        (lambda p: llmc(p, [1, 2], 20240326, 3), GPT2, None, "holds a model"),
        (lambda p: llmc(p, joined([50256])), LLAMA3, None, "Give GPT-2's as --tokenizer"),
        (lambda p: llmc(p, joined([50256])), Wide(50277, 32), None, "Give GPT-2's as --tokenizer"),
        (lambda p: megatron(p, [[[1, 2, -1]]], "i4"), GPT2, None, "token 2 has the id -1"),
        (lambda p: megatron(p, [[[1], [2**32 + 1]]], "u8"), GPT2, None, "token 1 has the id 4294967297"),
        (lambda p: megatron(p, [[[1.0]]], "f4"), GPT2, None, "type code 7"),
        (lambda p: megatron(p, [[[1]]]).unlink(), GPT2, None, "no .bin of the same name"),
        (lambda p: flat(megatron(p, [[[1, 2]]]), [1]), GPT2, None, r"2 bytes, and .*x\.idx describes 4"),
        (lambda p: flat(megatron(p, [[[1, 2]]]), [1, 2, 3]), GPT2, None, "not a pair"),
        (lambda p: megatron(p, [[[1], [2]]], firsts=[0, 2, 1]), GPT2, None, "damaged"),
        (lambda p: megatron(p, [[[1], [2]]], firsts=[0, 3]), GPT2, None, "damaged"),
        (lambda p: megatron(p, [[[1], [2]]], firsts=[1, 2]), GPT2, None, "damaged"),
        (lambda p: flat(p, [1]).with_suffix(".idx").write_bytes(b"TNTIDX\0\0"), GPT2, None, "lazy or cached"),
        (lambda p: flat(p, [1]).with_suffix(".idx").write_text("other"), GPT2, None, "not a Megatron index"),
        (lambda p: p.with_suffix(".bin.gz").write_bytes(gzip.compress(b"ab")), GPT2, None, "Unpack it"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, write, tokenizer, token_type, message):
    write(tmp_path / "x.bin")
    with pytest.raises(UserError, match=rf"x\.(bin|idx).*({message})"):
        read(tmp_path, tokenizer=tokenizer, token_type=token_type)


def test_an_unknown_type_lists_the_known(tmp_path):
    with pytest.raises(UserError, match=r"float32 is not one of.*uint16"):
        read(flat(tmp_path / "x.bin", [1]), token_type="float32")


def test_a_megatron_file_without_its_index_needs_a_type(tmp_path):
    path = flat(tmp_path / "web_text_document.bin", joined(after=[EOS]))
    with pytest.raises(UserError, match=r"no \.idx beside it"):
        read(path)
    assert read(path, token_type="uint16") == IDS


def test_an_index_cut_anywhere_or_with_a_changed_length_or_pointer_is_refused(tmp_path):
    index = megatron(tmp_path / "web", [[[1, 2], [3]], [[4, 5, 6]]]).with_suffix(".idx")
    whole = index.read_bytes()
    changed = [whole[:at] + bytes([whole[at] ^ 0x82]) + whole[at + 1 :] for at in range(34 + 3 * 12)]
    for content in [*(whole[:size] for size in range(len(whole))), *changed]:
        index.write_bytes(content)
        with pytest.raises(UserError, match=r"web\.idx"):
            read(index)


def test_an_id_out_of_range_stops_at_its_place_even_with_skip_bad(tmp_path):
    (source,) = opened(flat(tmp_path / "train.bin", [*[1] * 300_000, EOS, 366]))
    with pytest.raises(UserError, match=r"train\.bin: token 300,001 has the id 366.*0 to 365.*--tokenizer"):
        [ReadStats(skip_bad=True).load(record) for record in source.records()]


def test_a_wrong_tokenizer_whose_range_fits_is_refused(tmp_path, workspace, caplog):
    right = load_tokenizer(str(workspace / "tokenizer.model"))
    documents = [right.encode(text).tolist() for text in stories(100, 1)]
    opened(megatron(tmp_path / "right", [[ids] for ids in documents]), tokenizer=right)
    assert not caplog.text
    other = [[110 + byte for byte in ids] for ids in IDS]  # as from a tokenizer that merges nothing
    wrong = megatron(tmp_path / "wrong", [[ids] for ids in other])
    with pytest.raises(UserError, match=r"wrong\.bin: \d+% of its first ids change.*--trust-tokenizer"):
        opened(tmp_path / "right", wrong, tokenizer=right)
    assert read(wrong, tokenizer=right, trust=True) == other
    opened(flat(tmp_path / "unbroken.bin", joined() * 50))
    assert "unbroken.bin: its first 65,536 tokens have no end-of-text id" in caplog.text


def test_a_run_that_starts_inside_a_word_is_no_sign_of_another_tokenizer(tmp_path):
    class Initial(Bytes):
        """As with T5's, a text's first word has other ids than the same letters inside a word."""

        def encode(self, text):
            word, space, rest = text.partition(" ")
            return super().encode(word.upper() + space + rest)

    documents = [list(b"quad is a space")] * 100
    assert (
        read(flat(tmp_path / "x.bin", joined(after=[EOS], documents=documents)), tokenizer=Initial())
        == documents
    )


SEQUENCES = st.lists(st.sampled_from([1, 2, 3, 128000, 128001]), max_size=6)


@given(
    documents=st.lists(st.lists(SEQUENCES, max_size=3), max_size=6),
    form=st.sampled_from(["megatron", "fairseq", "short", "flat", "llmc"]),
    block=st.integers(1, 9),
    starts=st.lists(st.integers(0, 100), min_size=4, max_size=4),
)
def test_documents_lie_between_separators_from_any_start(tmp_path_factory, documents, form, block, starts):
    path = tmp_path_factory.mktemp("any") / "x.bin"
    sequences = [sequence for document in documents for sequence in document]
    spans = [[*itertools.chain(*sequences)]]
    if form == "flat":
        flat(path, spans[0], "u4")
    elif form == "llmc":
        llmc(path, spans[0], 20240801, 7, "u4")
    else:
        listed = documents[: {"megatron": None, "fairseq": 0, "short": 2}[form]]
        firsts = [0, *itertools.accumulate(map(len, listed))]
        megatron(path, documents, "u4", firsts, fairseq=form == "fairseq")
        spans = [[*itertools.chain(*document)] for document in listed] + sequences[firsts[-1] :]
    runs = [[*run] for span in spans for text, run in itertools.groupby(span, lambda i: i < 9) if text]

    def found(records):
        return [(record.offset, record.load().ids.tolist()) for record in records]

    with mock.patch.object(tokens, "_BLOCK", block), mock.patch.object(tokens, "_INDEX_BLOCK", block):
        (source,) = opened(path, tokenizer=LLAMA3, token_type="uint32")
        whole = found(source.records())
        assert [ids for _, ids in whole if ids] == runs
        for start in [*starts, source.size, source.size + 1]:
            assert found(source.records(start)) == [each for each in whole if each[0] >= start]
        assert [each for part in Partition([source], 32).parts() for each in found(part)] == whole


def test_remote_files(tmp_path):
    megatron(tmp_path / "web", [[ids] for ids in IDS])
    llmc(tmp_path / "x.bin", joined([EOS]))
    memory = fsspec.filesystem("memory")
    memory.put(str(tmp_path), "/tokens", recursive=True)
    try:
        assert read("memory://tokens/web.idx") == IDS
        assert read("memory://tokens") == IDS + IDS
    finally:
        memory.rm("/tokens", recursive=True)


def test_the_stamp_follows_the_index_and_the_type(tmp_path):
    path = flat(tmp_path / "x.bin", [1, 0, 2, 0])
    stamps = {opened(path, token_type=kind)[0].stamp for kind in ("uint16", "uint32")}
    for firsts in ([0, 2], [0, 1, 2]):
        index = megatron(tmp_path / "other", [[[1, 0], [2, 0]]], firsts=firsts).with_suffix(".idx")
        index.replace(tmp_path / "x.idx")
        stamps.add(opened(path)[0].stamp)
    assert len(stamps) == 4


def test_a_document_has_a_limit_and_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_BLOCK", 1000)
    monkeypatch.setattr(tokens, "MAX_TOKENS", 5500)
    path = tmp_path / "x.bin"
    for before, after in itertools.product([[], [EOS]], repeat=2):
        assert read(flat(path, joined(before, after, [[1] * 5500]))) == [[1] * 5500]
        with pytest.raises(UserError, match="more than 5,500 tokens in a row"):
            read(flat(path, joined(before, after, [[1] * 5501])))
    path.write_bytes(np.array([*[1] * 4999, EOS], "<u2").tobytes() * 400)
    (source,) = opened(path)
    tracemalloc.start()
    count = sum(1 for _ in source.records())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400
    assert peak < source.size / 20


def test_a_long_document_is_decoded_in_pieces_without_a_change(tmp_path, workspace, monkeypatch):
    monkeypatch.setattr(tokens, "_PIECE", 41)
    text = " ".join(f"{story} 你好🙂" * 2 for story in stories(30, 4)) + "世界" * 99
    ours = load_tokenizer(str(workspace / "tokenizer.model"))
    for tokenizer in (BYTES, ours):
        (source,) = opened(flat(tmp_path / "x.bin", tokenizer.encode(text)), tokenizer=tokenizer)
        assert [record.load().text for record in source.records()] == [text]
