"""A Hugging Face tokenizer folder against AutoTokenizer, for every class, side file and setting."""

import pickle

import pytest

from llm.tokenizer import classes, load_stored, load_tokenizer
from llm.tokenizer.base import ROLES
from tests.helpers import thorough
from tests.reference.tokenizer_folders import FAMILIES, SENTENCES, texts, write_folder

pytestmark = pytest.mark.reference


def framed(tokenizer, *given):
    """The ids and the token types of one text or two."""
    ids = dict(zip("AB", (tokenizer.parse(text).tolist() for text in given), strict=False))
    layout = tokenizer.frame[len(given) - 1] if tokenizer.frame else [(name, 0) for name in ids]
    pairs = [(i, kind) for part, kind in layout for i in ids.get(part, [part])]
    return [i for i, _ in pairs], [kind for _, kind in pairs]


def assert_same(ours, theirs, seed=0):
    assert ours.roles == {r: i for r in ROLES if (i := getattr(theirs, f"{r}_token_id")) is not None}
    assert ours.eos == ours.roles.get("eos", ours.eos)
    assert {piece: i for i, piece in enumerate(ours.vocabulary())} == theirs.get_vocab()
    for text in [SENTENCES[0], *SENTENCES[-2:], *texts([], seed)]:
        if "big cat" not in text:  # which may be a special token, in other letters
            assert ours.encode(text).tolist() == theirs.encode(text, add_special_tokens=False), text
    samples = texts(sorted(theirs.get_added_vocab(), key=theirs.get_added_vocab().get)[-12:], seed)
    for text, other in zip(samples, samples[::-1], strict=True):
        assert ours.parse(text).tolist() == theirs.encode(text, add_special_tokens=False), text
        assert framed(ours, text)[0] == theirs.encode(text), text
        pair, (ids, types) = theirs(text, other, return_token_type_ids=True), framed(ours, text, other)
        assert ids == pair.input_ids
        assert not ours.frame or types == pair.token_type_ids
    assert theirs.encode("a")[: len(ours.opening) + 1] == [*ours.opening, ours.parse("a")[0]]


@pytest.mark.parametrize("seeds", [range(4), thorough(range(4, 60))], ids=len)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_gives_transformers_ids_and_so_does_its_stored_copy(family, seeds, tmp_path):
    import transformers

    for seed in seeds:
        folder, copy = tmp_path / str(seed), tmp_path / f"{seed}-copy"
        folder.mkdir()
        copy.mkdir()
        print(seed, write_folder(folder, family, seed))
        theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), load_tokenizer(str(folder))
        assert_same(ours, theirs, seed)
        ours.save(copy)
        stored = pickle.loads(pickle.dumps(load_stored(copy, ours.stored_name)))
        assert_same(stored, theirs, seed)
        assert stored.fingerprint == ours.fingerprint == load_tokenizer(str(copy)).fingerprint


@pytest.mark.parametrize("name", [None, "GPT2Tokenizer"])
def test_each_model_type_has_transformers_class(name):
    from transformers.models.auto import tokenization_auto as auto

    for model_type in classes.MODEL_TYPES | classes.OVERRULING_TYPES:
        theirs = auto.TOKENIZER_MAPPING_NAMES.get(model_type)
        overrules = model_type in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
        if name and not overrules and theirs != "TokenizersBackend":
            theirs = name
        expected = classes.choose({"tokenizer_class": theirs or classes.GENERIC}, {}, None)[0]
        assert classes.choose({"tokenizer_class": name}, {"model_type": model_type}, None)[0] == expected
