"""Tokenizers from the hub against transformers'."""

import shutil

import pytest

from llm import hub
from llm.tokenizer import load_stored, load_tokenizer
from tests.helpers import stories, thorough
from tests.reference.compare import TEXT
from tests.reference.test_tokenizer_folders import assert_same

pytestmark = pytest.mark.reference


@pytest.mark.parametrize(
    "model",
    [
        "openai-community/gpt2",
        thorough("HuggingFaceTB/SmolLM2-135M"),
        thorough("albert/albert-base-v2"),
        thorough("google/flan-t5-small"),
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
    ],
)
def test_hub_tokenizers(model, tmp_path):
    import transformers

    ours, theirs = load_tokenizer(f"hf:{model}"), transformers.AutoTokenizer.from_pretrained(model)
    for text in (TEXT, "\n".join(stories(2000, 0))):
        assert ours.encode(text).tolist() == theirs.encode(text, add_special_tokens=False)
    assert ours.eos == (theirs.sep_token_id if theirs.eos_token_id is None else theirs.eos_token_id)
    assert_same(ours, theirs)
    spelled = set(ours.encode("a " + " b".join(theirs.all_special_tokens)).tolist())
    assert spelled & set(theirs.all_special_ids) <= {theirs.unk_token_id} - {ours.eos}
    ours.save(tmp_path)
    assert load_stored(tmp_path, ours.stored_name).fingerprint == ours.fingerprint


@pytest.mark.real_data  # that tier has the other version of tokenizers
def test_gpt_2_s_tokenizer_has_one_fingerprint_in_every_library_version():
    assert load_tokenizer("hf:openai-community/gpt2").fingerprint == "36b5fee37f8f2dd4"


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", thorough("FacebookAI/roberta-base"), "google-bert/bert-base-uncased"]
)
def test_a_folder_with_only_the_vocabulary_gives_the_same_tokenizer(name, tmp_path):
    for path in hub.fetch(f"hf:{name}", hub.TOKENIZER_FILES).iterdir():
        if path.name in hub.TOKENIZER_FILES and path.name != "tokenizer.json":
            shutil.copy(path, tmp_path)
    ours, whole = load_tokenizer(str(tmp_path)), load_tokenizer(f"hf:{name}")
    assert (ours.fingerprint, ours.special_tokens) == (whole.fingerprint, whole.special_tokens)
    assert ours.decode(ours.encode(TEXT)) == whole.decode(whole.encode(TEXT))
