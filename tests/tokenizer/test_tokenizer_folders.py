"""Hugging Face tokenizer folders, without transformers: what is refused, and what is stored."""

import json
from types import SimpleNamespace

import pytest

from llm import UserError
from llm.api import load_recipe
from llm.convert.stored import HuggingFaceOrigin, ModelDescription, StoredModel
from llm.tokenizer import load_stored, load_tokenizer
from llm.tokenizer.huggingface import added_tokens
from llm.training.run_dir import with_run_settings
from tests.helpers import model_config

pytestmark = pytest.mark.smoke
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "Cat", "<end>"]
SETTINGS, BERT = "tokenizer_config.json", {"model_type": "bert"}


@pytest.fixture
def folder(tmp_path):
    """A cased BERT tokenizer, with the side files that are given."""
    vocab = {piece: i for i, piece in enumerate(PIECES)}
    model = {"type": "WordPiece", "vocab": vocab, "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    spec = {
        "version": "1.0",
        "added_tokens": added_tokens({piece: vocab[piece] for piece in PIECES[:5]}, PIECES, spaced=False),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model | {"max_input_chars_per_word": 100},
    }

    def write(files):
        for name, content in ({"tokenizer.json": spec} | files).items():
            (tmp_path / name).write_text(json.dumps(content))
        return str(tmp_path)

    return write


def test_the_end_of_text_token_may_be_named_only_in_the_map(folder):
    tokenizer = load_tokenizer(folder({"special_tokens_map.json": {"eos_token": {"content": "<end>"}}}))
    assert (tokenizer.eos, tokenizer.roles) == (7, {"eos": 7})
    assert tokenizer.parse("cat<end>").tolist() == [5, 7]


def test_a_setting_overrules_tokenizer_json_unless_that_has_another_name(folder, tmp_path):
    name = folder({SETTINGS: {"tokenizer_class": "BertTokenizer", "do_lower_case": True}})
    for given in (name, f"{name}/tokenizer.json"):
        assert load_tokenizer(given).encode("Cat").tolist() == [5]
    copy = (tmp_path / "tokenizer.json").rename(tmp_path / "copy.json")
    assert load_tokenizer(str(copy)).encode("Cat").tolist() == [6]


def test_a_stored_tokenizer_is_read_as_it_is(folder, tmp_path):
    folder({"config.json": BERT, SETTINGS: {"eos_token": "<end>"}, "added_tokens.json": {"dog": 8}})
    stored = load_stored(tmp_path, "tokenizer.json")
    assert (stored.vocabulary(), stored.eos, stored.frame) == (PIECES, 7, None)
    assert stored.encode("Cat").tolist() == [6]


def test_a_run_that_read_tokenizer_json_as_it_is_keeps_its_ids(folder, tmp_path):
    name, recorded = folder({"config.json": BERT}), load_stored(tmp_path, "tokenizer.json").fingerprint
    assert load_tokenizer(name).fingerprint != recorded
    origin = HuggingFaceOrigin(config=BERT, spellings={})
    tuned = ModelDescription(model=model_config("gpt"), origin=origin, fingerprint=recorded)
    assert StoredModel("tuned", tmp_path, tuned, {}).tokenizer.encode("Cat").tolist() == [6]

    recipe, record = (
        load_recipe("gpt-tiny"),
        SimpleNamespace(tokenizer="tokenizer.json", fingerprint=recorded),
    )
    run = SimpleNamespace(recipe=recipe, record=record, local=tmp_path / "run")
    for given in (name, f"{name}/tokenizer.json"):
        assert (
            with_run_settings(recipe.replace(tokenizer=given), run).tokenizer == f"{name}/run/tokenizer.json"
        )


@pytest.mark.parametrize(("own", "ids"), [(None, [5]), ("tokenizer.json", [6])])
def test_a_converted_folder_has_its_origin_s_class_unless_we_stored_its_tokenizer(folder, own, ids):
    config = {"format": 1, "tokenizer": own, "origin": {"config": BERT}}
    assert load_tokenizer(folder({"config.json": config})).encode("Cat").tolist() == ids


def test_a_key_that_transformers_5_ignores_is_named(folder, caplog):
    assert load_tokenizer(folder({SETTINGS: {"add_bos_token": True, "bos_token": "[CLS]"}})).opening == []
    assert '"add_bos_token": true has no effect' in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({SETTINGS: {"auto_map": {"AutoTokenizer": ["code.Mine", None]}}}, '"auto_map"'),
        ({SETTINGS: {"tokenizer_class": "MPNetTokenizer"}}, '"tokenizer_class": "MPNetTokenizer"'),
        ({"config.json": {"model_type": "deberta-v2"}}, '"model_type": "deberta-v2"'),
        ({"config.json": {"model_type": "gpt2"}}, '"model_type": "gpt2" .* is BPE'),
        ({SETTINGS: {"fast_tokenizer_files": ["tokenizer.4.json"]}}, '"fast_tokenizer_files"'),
        ({SETTINGS: {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}}, '"add_prefix_space"'),
        ({SETTINGS: {"do_lower_case": "false"}}, '"do_lower_case" must be true or false'),
        ({SETTINGS: {"eos_token": "<edn>"}}, '"eos_token" is .<edn>.'),
        ({SETTINGS: {"cls_token": None}, "config.json": BERT}, '"cls_token" is null'),
        ({SETTINGS: {"added_tokens_decoder": {"9": {"content": "x"}}}}, '"added_tokens_decoder".* id 9'),
        ({SETTINGS: {"added_tokens_decoder": ["x"]}}, '"added_tokens_decoder" must be an object'),
        ({SETTINGS: {"extra_ids": 10**12}}, '"extra_ids" must be'),
        ({"added_tokens.json": {"cat": 8}}, "added_tokens.json gives 'cat' the id 8"),
        ({"tokenizer.json": []}, "is not a Hugging Face tokenizer.json"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_its_key(folder, files, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(folder(files))


def test_a_class_that_would_drop_the_file_s_own_pattern_is_refused(folder):
    split = {"type": "Split", "pattern": {"Regex": r"\d{1,3}"}, "behavior": "Isolated", "invert": False}
    steps = {"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel"}]}
    spec = {"pre_tokenizer": steps, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    with pytest.raises(UserError, match=r'"GPT2Tokenizer" .* another pattern'):
        load_tokenizer(folder({"tokenizer.json": spec, SETTINGS: {"tokenizer_class": "GPT2Tokenizer"}}))
