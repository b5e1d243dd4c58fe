"""Continued pretraining of random models with generated tokenizer folders, as transformers sees it."""

import json
import random

import numpy as np
import pytest

import llm
from llm.convert.job import ConvertOptions, convert
from llm.convert.opening import open_model
from llm.replay import inputs_by_step
from llm.tokenizer import load_tokenizer
from testing.synthetic import prepare_texts
from tests.helpers import metrics, stories, thorough
from tests.reference.test_imports import saved
from tests.reference.tokenizer_folders import SENTENCES, texts, write_folder

pytestmark = pytest.mark.reference

CLASSES = {
    "llama": "LlamaForCausalLM",
    "llama3": "LlamaForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "neox": "GPTNeoXForCausalLM",
    "gpt1": "OpenAIGPTLMHeadModel",
    "bert": "BertForMaskedLM",
    "roberta": "RobertaForMaskedLM",
    "xlmr": "XLMRobertaForMaskedLM",
    "albert": "AlbertForPreTraining",
    "xlnet": "XLNetLMHeadModel",
    "t5": "T5ForConditionalGeneration",
    "bart": "BartForConditionalGeneration",
}
QUICK = [("llama", 0), ("bert", 0), ("bart", 0)]
# One folder's EOS is its unknown token, and the other puts no SEP after an encoder's text.
REFUSED = {("gpt1", 1): "into its end-of-text token", ("albert", 2): r"reads a text as \[CLS\] TEXT,"}
OTHERS = [(family, seed) for family in CLASSES for seed in range(3)]
CASES = QUICK + [thorough(*case) for case in OTHERS if case not in QUICK and case not in REFUSED]
ONE_STEP = ["data.seq_len=32", "train.steps=1", "train.batch_size=4", "optimizer.learning_rate=1e-12"]
MESSAGES = [{"role": "user", "content": "The cat"}]


def random_model(folder, family, seed):
    import transformers

    folder.mkdir()
    chance, files = random.Random(seed), write_folder(folder, family, seed)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    size = len(transformers.AutoTokenizer.from_pretrained(folder))
    settings = {"vocab_size": size + chance.randrange(1, 9), "bos_token_id": chance.randrange(3)}
    if family in ("t5", "bart"):
        settings["decoder_start_token_id"] = chance.randrange(3)
    elif CLASSES[family].endswith("CausalLM"):
        settings["eos_token_id"] = chance.sample(range(size), 2)
    saved(folder, CLASSES[family], files["config.json"] | settings)
    if (path := folder / "generation_config.json").exists():
        generation = json.loads(path.read_text()) | {"do_sample": True, "temperature": 0.7}
        path.write_text(json.dumps(generation | {"_from_model_config": False}))
    return folder


def one_step(model, tmp_path, *overrides):
    prepare_texts([text[:60] for text in stories(200, 0)], load_tokenizer(str(model)), tmp_path / "a")
    settings = [f"init_from={model}", f"data.corpora.a.path={tmp_path}/a", *ONE_STEP, "eval.every=0"]
    llm.train(llm.load_recipe("continue", [*settings, *overrides]), tmp_path / "run")
    return tmp_path / "run"


def seen_by_transformers(folder, name):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, name).from_pretrained(folder)
    samples = texts(tokenizer.all_special_tokens, 0)
    inputs = tokenizer(SENTENCES[0][:80], return_tensors="pt", return_token_type_ids=False)
    if model.config.is_encoder_decoder:
        inputs["labels"] = inputs["input_ids"]
    with torch.no_grad():
        output = model(**inputs)
    ignored = dict.fromkeys(("_name_or_path", "transformers_version"))
    settings = {
        "config": model.config.to_dict() | ignored,
        "generation": model.can_generate() and model.generation_config.to_dict() | ignored,
        "ids": [dict(tokenizer(*pair)) for text in samples for pair in ([text], [text, samples[0]])],
        "tokens": (type(tokenizer), tokenizer.special_tokens_map, tokenizer.get_vocab()),
        "chat": tokenizer.apply_chat_template(MESSAGES, tokenize=False),
    }
    return settings, output["logits" if "logits" in output else "prediction_logits"].log_softmax(-1).numpy()


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_a_step_that_moves_nothing_changes_no_score_id_or_setting(family, seed, tmp_path):
    original = random_model(tmp_path / "original", family, seed)
    run = one_step(original, tmp_path, *(["data.seq_len=64"] if family == "xlnet" else []))
    convert(open_model(run), tmp_path / "export", ConvertOptions("hf"))
    (before, expected), (after, scores) = (
        seen_by_transformers(tmp_path / name, CLASSES[family]) for name in ("original", "export")
    )
    assert after == before
    np.testing.assert_allclose(scores, expected, atol=1e-6)


@pytest.mark.parametrize(("family", "seed"), REFUSED)
def test_a_tokenizer_that_training_cannot_follow_is_refused(family, seed, tmp_path):
    with pytest.raises(llm.UserError, match=REFUSED[family, seed]):
        one_step(random_model(tmp_path / "original", family, seed), tmp_path)


def test_the_training_loss_is_transformers_with_bos_before_each_document(tmp_path):
    import torch
    import transformers

    folder = tmp_path / "original"
    random_model(folder, "llama", 0)
    transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id != tokenizer.eos_token_id
    model, run = transformers.AutoModelForCausalLM.from_pretrained(folder), one_step(folder, tmp_path)
    ((_, inputs),) = inputs_by_step(str(run), (), range(1, 2))
    total = 0.0
    for targets in inputs.dataset.rows(range(4)).ids[:, 1:]:
        for document in filter(len, np.split(targets, np.flatnonzero(targets == tokenizer.eos_token_id) + 1)):
            ids = torch.tensor([[tokenizer.bos_token_id, *document.tolist()]])
            total += model(ids, labels=ids).loss.item() * len(document)
    assert metrics(run)[-1]["loss"] == pytest.approx(total / (4 * 32), abs=1e-5)
