import functools
import io
import json
import pickle
import random

import pytest
import sentencepiece as library
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llm import UserError
from llm.tokenizer import base, load_stored, load_tokenizer, sentencepiece, training
from llm.tokenizer.huggingface import HuggingFace, added_tokens, specification
from tests.helpers import stories

pytestmark = pytest.mark.smoke
TEXT = st.lists(
    st.one_of(st.text(), st.sampled_from([" ", "  ", "\n", "\t", "\r\n", "▁", "</s>", "The cat"]))
)


def word_level(folder, **changes):
    vocabulary = {"[UNK]": 0, "</s>": 1, "a": 2, "b": 3, "</": 4, "s": 5, ">": 6}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": token, **flags} for n, token in enumerate(["[UNK]", "</s>"])],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (folder / "words.json").write_text(json.dumps(spec | changes))
    return str(folder / "words.json")


@pytest.fixture(scope="module", params=["bpe", "unigram", "bytes"])
def lossless(request):
    if request.param == "bytes":
        return load_tokenizer("bytes")
    return sentencepiece.SentencePiece(training.train_sentencepiece(stories(300, 0), 390, request.param))


@given(parts=TEXT)
@example(parts=[" ▁ ▁▁a▁", "\ufeff\0\ufffd▅ ⁇ <0x41>", "ﬁＡe\u0301", "<mask><extra_id_0><s><pad>[NLU]  \n"])
def test_text_round_trips_and_never_becomes_a_special_token(lossless, parts):
    text = "".join(parts)
    ids = lossless.encode(text).tolist()
    assert lossless.decode(ids) == text
    assert not {lossless.vocabulary()[i] for i in ids} & {
        base.PAD,
        base.UNK,
        base.BOS,
        base.EOS,
        *base.CONTROL,
    }


def test_every_family_finds_its_special_tokens(lossless):
    assert {"<pad>", "<s>", "</s>", "<mask>", "<cls>", "<sep>", "<extra_id_99>"} <= set(lossless.vocabulary())
    assert lossless.vocabulary()[lossless.eos] == "</s>"


def test_training_gives_the_asked_size_and_the_same_model_twice():
    first, second = (training.train_sentencepiece(stories(200, 0), 430, sample_chars=9000) for _ in range(2))
    assert first == second
    assert sentencepiece.SentencePiece(first).vocab_size == 430


def test_an_alphabet_larger_than_the_vocabulary_falls_back_to_bytes():
    text = "".join(chr(0x4E00 + n % 3000) + "的一是不了"[n % 5] + "人我在"[n % 3] for n in range(20000))
    tokenizer = sentencepiece.SentencePiece(training.train_sentencepiece([text], 400))
    for sample in (text, " spaces  were never seen ▁\n"):
        assert tokenizer.decode(tokenizer.encode(sample).tolist()) == sample


@pytest.mark.parametrize(
    ("size", "message"), [(100, "--vocab-size 382 or more"), (50000, r"--vocab-size \d+ or add")]
)
def test_an_impossible_size_says_what_is_possible(size, message):
    with pytest.raises(UserError, match=message):
        training.train_sentencepiece(stories(20, 0), size)


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_the_advised_size_works(algorithm):
    with pytest.raises(training.VocabularyTooLarge) as error:
        training.train_sentencepiece(stories(300, 0), 5000, algorithm)
    assert training.train_sentencepiece(stories(300, 0), error.value.most, algorithm)


@settings(max_examples=25)
@given(corpus=st.text(min_size=300, max_size=600), parts=TEXT)
def test_a_tokenizer_trained_on_anything_round_trips_anything(corpus, parts):
    tokenizer, text = (
        sentencepiece.SentencePiece(
            training.train_sentencepiece(
                [corpus, "qwe,ewq,wqe,eqw,qew,weq,qqwwee,eewwqq,qeqeww,wewqqe" * 20], 382
            )
        ),
        "".join(parts),
    )
    assert tokenizer.decode(tokenizer.encode(text).tolist()) == text


@pytest.mark.parametrize("dummy_prefix", [False, True])
def test_a_long_text_is_cut_without_changing_its_ids(monkeypatch, dummy_prefix):
    monkeypatch.setattr(base, "_CHUNK_CHARS", 500)
    model = io.BytesIO()
    options = {"vocab_size": 90, "model_type": "bpe", "add_dummy_prefix": dummy_prefix, "minloglevel": 2}
    options["remove_extra_whitespaces"] = False
    library.SentencePieceTrainer.train(sentence_iterator=iter(stories(200, 0)), model_writer=model, **options)
    tokenizer, text = sentencepiece.SentencePiece(model.getvalue()), "\n  ".join(stories(200, 1))
    assert len(list(tokenizer.pieces(text))) > 20
    assert tokenizer.encode(text).tolist() == library.SentencePieceProcessor(
        model_proto=model.getvalue()
    ).encode(text)


@pytest.mark.parametrize(
    "text", ["".join(stories(300, 1)).replace(" ", "-"), "a" * 30_000, " " * 30_000], ids=len
)
def test_text_without_a_place_to_cut_is_still_encoded_in_pieces(workspace, monkeypatch, text):
    monkeypatch.setattr(base, "_CHUNK_CHARS", 300)
    tokenizer = load_tokenizer(str(workspace / "tokenizer.model"))
    assert max(map(len, tokenizer.pieces(text))) <= 16 * 300 < len(text)
    assert tokenizer.encode(text).tolist() == tokenizer._encode(text)


@functools.cache
def with_its_export(kind):
    if kind == "bytes":
        tokenizer = load_tokenizer(kind)
    elif kind == "prefixed":
        model = io.BytesIO()
        options = {"vocab_size": 350, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
        options |= {"control_symbols": ["<mask>", "<extra_id_0>"], "normalization_rule_name": "identity"}
        library.SentencePieceTrainer.train(
            sentence_iterator=iter(stories(200, 0)), model_writer=model, **options
        )
        tokenizer = sentencepiece.SentencePiece(model.getvalue())
    else:
        tokenizer = sentencepiece.SentencePiece(training.train_sentencepiece(stories(300, 0), 390, kind))
    return tokenizer, HuggingFace(json.dumps(specification(tokenizer)), "</s>", "The export")


MARKED = ["The cat", "é", " ", "  ", "\n", "\u3000", "\x1c", "<", "<s>", "</s>", "<mask>", "<extra_id_0>"]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "prefixed", "bytes"])
@given(parts=st.lists(st.sampled_from(MARKED), max_size=9))
def test_special_tokens_are_parsed_as_the_exported_tokenizer_json_does(kind, parts):
    tokenizer, export = with_its_export(kind)
    ids = tokenizer.parse("".join(parts)).tolist()
    assert ids == export.parse("".join(parts)).tolist()
    assert ids.count(tokenizer.eos) == parts.count("</s>")


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("kind", ["bpe", "prefixed"])
@pytest.mark.parametrize("parts", [MARKED, ["cat", "<s>", "<extra_id_0>"]], ids=["spaces", "none"])
def test_a_long_text_is_parsed_in_pieces_without_changing_its_ids(monkeypatch, kind, exported, parts):
    monkeypatch.setattr(base, "_CHUNK_CHARS", 300)
    tokenizer, text = with_its_export(kind)[exported], "".join(random.Random(0).choices(parts, k=4000))
    assert max(map(len, tokenizer.pieces(text, parse=True))) < 1000
    assert tokenizer.parse(text).tolist() == tokenizer.parse_piece(text).tolist()


def test_a_stray_byte_does_not_take_the_characters_beside_it():
    ids = [*"ሰ".encode(), 0xE1, 258, *"é!".encode()]
    assert with_its_export("bytes")[1].decode(ids) == "ሰ\ufffdé!"


def test_an_added_token_that_is_also_a_piece_has_one_spelling(tmp_path):
    alphabet = [chr(n) for n in (*range(33, 127), *range(161, 173), *range(174, 324))]
    pieces = [*alphabet, "</s>", *(" " * n for n in range(2, 30))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocab = {piece: i for i, piece in enumerate(pieces)}
    path = word_level(
        tmp_path,
        added_tokens=added_tokens({piece: vocab[piece] for piece in pieces[256:]}, ["</s>"], spaced=False),
        pre_tokenizer=byte_level,
        decoder=byte_level,
        model={"type": "BPE", "vocab": vocab, "merges": []},
    )
    assert load_tokenizer(path).vocabulary() == pieces


def test_a_tokenizer_is_the_same_in_another_process(workspace, tmp_path):
    for name in ("bytes", str(workspace / "tokenizer.model"), word_level(tmp_path)):
        tokenizer = load_tokenizer(name)
        copy = pickle.loads(pickle.dumps(tokenizer))
        assert copy.fingerprint == tokenizer.fingerprint
        assert copy.encode("a </s> b").tolist() == tokenizer._encode("a </s> b")


def test_tokenizer_json_neither_truncates_nor_reads_special_tokens(tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    tokenizer = load_tokenizer(word_level(tmp_path, truncation=truncation))
    assert (tokenizer.encode("a b </s> c").tolist(), tokenizer.eos) == ([2, 3, 4, 5, 6, 0], 1)


def test_the_fingerprint_follows_behaviour_and_survives_storing(tmp_path):
    plain = load_tokenizer(word_level(tmp_path))
    assert load_tokenizer(word_level(tmp_path, normalizer=None)).fingerprint == plain.fingerprint
    other = load_tokenizer(word_level(tmp_path, pre_tokenizer={"type": "WhitespaceSplit"}))
    assert other.vocabulary() == plain.vocabulary()
    assert other.fingerprint != plain.fingerprint
    plain.save(tmp_path)
    assert load_stored(tmp_path, plain.stored_name).fingerprint == plain.fingerprint


def test_the_fingerprint_is_part_of_the_formats():
    assert load_tokenizer("bytes").fingerprint == "0b7b4aa8a43ec251"


def test_files_that_are_not_tokenizers(tmp_path):
    for name, content in [
        ("junk.model", "junk"),
        ("empty.model", ""),
        ("junk.json", "junk"),
        ("other.json", "[]"),
    ]:
        (tmp_path / name).write_text(content)
        with pytest.raises(UserError, match=name):
            load_tokenizer(str(tmp_path / name))
    with pytest.raises(UserError, match="no end-of-text token"):
        load_tokenizer(word_level(tmp_path, added_tokens=[]))
