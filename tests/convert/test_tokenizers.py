"""Our tokenizers as tokenizer.json, and older Hugging Face folders as ours."""

import functools
import io
import json

import pytest
import sentencepiece as library
from hypothesis import given
from hypothesis import strategies as st

from llm import UserError
from llm.convert.tokenizers import SAMPLE_TEXTS
from llm.tokenizer import load_tokenizer, sentencepiece, training
from llm.tokenizer.huggingface import HuggingFace, specification
from tests.helpers import stories

TEXTS = [*stories(200, 0), *SAMPLE_TEXTS * 20, *(" " * n + "x" + "." * n + "\n" * n for n in range(40))]
WORDS = [
    *" ".join(SAMPLE_TEXTS).split(),
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    ".",
    "...",
    "the",
    "<s>",
    " <mask>",
    "<0x41>",
]
# U+2581 is how both libraries spell a space; only our own encoding tells it from one.
texts = st.lists(st.sampled_from(WORDS) | st.characters(codec="utf-8", exclude_characters="\u2581")).map(
    "".join
)


def foreign(**options):
    """With the library's defaults: NFKC, a space in front, runs of spaces as one, and no bytes."""
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=(model := io.BytesIO()),
        vocab_size=205,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePiece(model.getvalue())


@functools.cache
def pair(kind):
    ours = {
        "bytes": lambda: load_tokenizer("bytes"),
        "bpe": lambda: sentencepiece.SentencePiece(training.train_sentencepiece(TEXTS, 700)),
        "unigram": lambda: sentencepiece.SentencePiece(training.train_sentencepiece(TEXTS, 520, "unigram")),
        "foreign bpe": lambda: foreign(model_type="bpe", user_defined_symbols=["@@"]),
        "foreign unigram": lambda: foreign(user_defined_symbols=["@@"]),
    }[kind]()
    return ours, HuggingFace(json.dumps(specification(ours)), "</s>", kind)


@pytest.mark.smoke
@pytest.mark.parametrize("kind", ["bytes", "bpe", "unigram"])
@given(texts)
def test_the_same_ids_and_the_same_text(kind, text):
    ours, written = pair(kind)
    assert written.encode(text).tolist() == ours.encode(text).tolist()
    assert written.decode(ours.encode(text).tolist()) == text


@pytest.mark.parametrize("kind", ["foreign bpe", "foreign unigram"])
def test_a_model_that_was_trained_elsewhere(kind):
    ours, written = pair(kind)
    for text in (*TEXTS[195:205], "  ﬁne   Ａ ", "a@@b @@ c", ""):
        assert written.encode(text).tolist() == ours.encode(text).tolist()


def test_a_model_of_whole_words_is_refused():
    with pytest.raises(UserError, match="BPE or a unigram"):
        specification(foreign(model_type="word"))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_folder_with_only_word_pieces(tmp_path, encoding, newline):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "un", "##do", "Un", "!"]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding=encoding, newline=newline)
    (tmp_path / "added_tokens.json").write_text('{"redo": 8}')
    tokenizer = load_tokenizer(str(tmp_path))
    assert (tokenizer.vocabulary(), tokenizer.eos) == ([*pieces, "redo", "[MASK]"], 3)
    assert tokenizer.encode("Undo! Redo x").tolist() == [4, 5, 7, 8, 1]
    (tmp_path / "special_tokens_map.json").write_text('{"additional_special_tokens": ["redo"]}')
    assert load_tokenizer(str(tmp_path)).special_tokens["redo"] == 8
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert load_tokenizer(str(tmp_path)).encode("Undo").tolist() == [6, 5]
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(UserError, match=r"tokenizer_class.*BertJapaneseTokenizer"):
        load_tokenizer(str(tmp_path))
