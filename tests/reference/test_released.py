"""Released models: imported, compared with transformers, and exported again."""

import pytest

from llm import load_model, load_recipe
from llm.config.recipe import model_config
from llm.convert.opening import open_model
from llm.convert.rewrites import differences
from tests.helpers import thorough

pytestmark = pytest.mark.reference


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",  # with masks among its tensors
        thorough("EleutherAI/pythia-70m"),  # in float16
        thorough("HuggingFaceTB/SmolLM2-135M"),  # in bfloat16
        thorough("google-bert/bert-base-uncased"),  # with older names for its norms
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",  # with only a vocab.txt
        thorough("FacebookAI/roberta-base"),
        thorough("albert/albert-base-v2"),  # with two different copies of a bias
        "google-t5/t5-small",  # with a tensor that nothing reads
        thorough("google/flan-t5-small"),
        thorough("facebook/bart-base"),  # with no prefix and no head
    ],
)
def test_logits_and_round_trip(name, tmp_path):
    import shutil

    from tools.check_conversions import check

    result = check(f"hf:{name}", (), tmp_path)
    shutil.rmtree(tmp_path)
    assert result.same_tensors
    assert result.report.agrees, result.report
    assert result.report.same_ids
    assert all(output.other_argmax == 0 for output in result.report.outputs.values())


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("gpt2-124m", "openai-community/gpt2"),
        ("bert-base", "google-bert/bert-base-uncased"),
        ("roberta-base", "FacebookAI/roberta-base"),
        thorough("albert-base", "albert/albert-base-v2"),
        ("t5-small", "google-t5/t5-small"),
        ("t5-1.1-small", "google/flan-t5-small"),  # fine-tuned from it
        thorough("bart-base", "facebook/bart-base"),
    ],
)
def test_a_full_size_recipe_is_the_released_model(recipe, name):
    """No count of parameters can check its heads, norms and activations."""
    assert differences(model_config(load_recipe(recipe)), open_model(f"hf:{name}").config) == {}


@pytest.mark.thorough
def test_generating_straight_from_the_hub():
    import torch
    import transformers

    name = "EleutherAI/pythia-70m"
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The old harbour was", return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = theirs.generate(**prompt, max_new_tokens=12, do_sample=False)[0, -12:].tolist()
    (ours,) = load_model(f"hf:{name}").generate("The old harbour was", max_tokens=12, temperature=0)
    assert ours.ids == expected
