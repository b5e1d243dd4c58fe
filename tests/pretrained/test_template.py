"""The special-token template, from an import through runs to an export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llm
from llm.convert.opening import open_model
from llm.convert.tokenizers import stored_template
from llm.data.packing import pack_documents
from llm.tokenizer import base, load_tokenizer
from testing.synthetic import prepare_texts
from tests.convert.models import edit_config, exported
from tests.finetune.helpers import jsonl
from tests.helpers import stories

FROZEN = ["train.steps=1", "train.batch_size=4", "optimizer.learning_rate=1e-12", "eval.every=0"]
PAD, BOS, EOS, TURN = 256, 258, 259, 263
CHAT = "{% for m in messages %}{{ m.content }}[NLU]{% endfor %}"
GENERATION = {"eos_token_id": [EOS, TURN], "do_sample": True, "temperature": 0.6}
TEXT = "The cat sees the river."


def read(path):
    return json.loads(path.read_text())


def open_with(folder, *opening):
    spec, pieces = read(folder / "tokenizer.json"), load_tokenizer("bytes").vocabulary()
    frame = base.untyped_frame([*opening, "A"], [*opening, "A", *opening, "B"])
    (folder / "tokenizer.json").write_text(
        json.dumps(spec | {"post_processor": base.to_post_processor(frame, pieces)})
    )


def corpus(tokenizer, folder):
    prepare_texts([text[:20] for text in stories(200, 0)], load_tokenizer(str(tokenizer)), folder)
    return f"data.corpora.a.path={folder}"


def shown(cli, *recipe):
    rows = cli("data", "show", *recipe, "--json").json["rows"]
    return [np.array([row[key] for row in rows]) for key in ("ids", "targets")], rows


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A Llama with a BOS token, two end ids, chat templates and 18 rows beyond its tokenizer's ids."""
    folder = exported(tmp_path_factory.mktemp("chat"), "llama-tiny", "model.vocab_size=384")
    open_with(folder, BOS)
    settings = read(folder / "tokenizer_config.json") | {"bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    edit_config(folder, bos_token_id=BOS, eos_token_id=[EOS, TURN], use_cache=False)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    (folder / "chat_template.jinja").write_text(CHAT)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("tools")
    return folder


@pytest.fixture(scope="module")
def continued(chat, tmp_path_factory):
    """A run that began from a copy of it, which is gone."""
    folder = tmp_path_factory.mktemp("continued")
    copy = shutil.copytree(chat, folder / "copy")
    settings = [f"init_from={copy}", corpus(copy, folder / "a"), *FROZEN]
    llm.train(llm.load_recipe("continue", settings), folder / "run")
    shutil.rmtree(copy)
    return folder / "run"


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.booleans())
def test_bos_opens_each_sequence_and_each_document(row, mask_documents):
    plain, opened = (pack_documents(np.array([row]), 0, mask_documents, bos) for bos in (None, 9))
    assert opened.ids[0].tolist() == [9 if n == 0 or i == 0 else i for n, i in enumerate(row)]
    np.testing.assert_equal(opened[1:], plain[1:])


@pytest.mark.parametrize("source", ["recipe", "run"])
def test_a_model_that_expects_bos_is_trained_with_it(cli, chat, continued, source):
    new = ["gpt-tiny", f"init_from={chat}", "data.seq_len=32", f"data.corpora.a.path={continued.parent}/a"]
    (stored, targets), rows = shown(cli, *(new if source == "recipe" else [continued]))
    read_by_model = np.array([row["tokens"]["ids"] for row in rows])
    assert (targets == stored[:, 1:]).all() and EOS in stored[:, 1:-1]
    assert (read_by_model[:, 0] == BOS).all()
    assert (read_by_model[:, 1:] == np.where(stored == EOS, BOS, stored)[:, 1:-1]).all()


def test_a_run_from_before_templates_keeps_its_samples(cli, continued, tmp_path):
    run = shutil.copytree(continued, tmp_path / "run")
    record = read(run / "run.json")
    del record["inherited"]
    (run / "run.json").write_text(json.dumps(record | {"format": 2}))
    (stored, _), rows = shown(cli, run)
    assert [row["tokens"]["ids"] for row in rows] == stored[:, :-1].tolist()


def test_it_outlasts_a_resume_a_converted_folder_and_a_second_run(cli, chat, continued, tmp_path):
    run = shutil.copytree(continued, tmp_path / "run")
    cli("train", run, "train.steps=2", "--out", run)
    cli("convert", run, "--to", "native", "--out", tmp_path / "native")
    data = f"data.corpora.a.path={continued.parent}/a"
    cli("train", "continue", f"init_from={tmp_path}/native", data, *FROZEN, "--out", tmp_path / "second")
    cli("convert", tmp_path / "second", "--to", "hf", "--out", tmp_path / "hf")

    names = {path.relative_to(chat) for path in chat.rglob("*.*")}
    assert {path.relative_to(tmp_path / "hf") for path in (tmp_path / "hf").rglob("*.*")} == names
    for name in names - {Path("model.safetensors"), Path("config.json")}:
        assert (tmp_path / "hf" / name).read_bytes() == (chat / name).read_bytes()
    assert read(tmp_path / "hf/config.json") == read(chat / "config.json")
    (expected,) = llm.load_model(chat).score(TEXT)
    for model in (run, tmp_path / "hf"):
        (score,) = llm.load_model(model).score(TEXT)
        assert score.log_probability == pytest.approx(expected.log_probability, abs=1e-4)
        assert stored_template(open_model(model)) == stored_template(open_model(chat))


def test_fine_tuning_reads_it_and_passes_it_on(cli, chat, continued, tmp_path):
    examples = jsonl(tmp_path / "train.jsonl", [{"prompt": "The cat", "completion": " sees"}] * 4)
    command = ["finetune", continued, "--task", "complete", "--train", examples, *FROZEN]
    cli(*command, "--out", tmp_path / "tuned")
    cli("convert", tmp_path / "tuned", "--to", "hf", "--out", tmp_path / "hf")
    assert stored_template(open_model(tmp_path / "hf")) == stored_template(open_model(chat))


def test_a_grown_vocabulary_and_another_architecture_keep_it(cli, chat, tmp_path):
    spec = read(chat / "tokenizer.json")
    spec["added_tokens"].append(spec["added_tokens"][-1] | {"id": 366, "content": "cat", "special": False})
    (tmp_path / "grown.json").write_text(json.dumps(spec | {"post_processor": None}))
    settings = [corpus(tmp_path / "grown.json", tmp_path / "a"), "model.decoder.rotary_base=99", *FROZEN]
    cli("train", "continue", f"init_from={chat}", *settings, "--out", tmp_path / "run")
    cli("convert", tmp_path / "run", "--to", "hf", "--out", tmp_path / "hf")
    export, config = open_model(tmp_path / "hf"), read(tmp_path / "hf/config.json")
    assert export.tokenizer.encode("cat").tolist() == [366]
    assert stored_template(export) == stored_template(open_model(chat))
    assert (config["bos_token_id"], config["eos_token_id"], config["pad_token_id"]) == (BOS, [EOS, TURN], PAD)


def test_a_template_that_the_objective_has_no_room_for_is_refused(cli, chat, continued, tmp_path):
    model = shutil.copytree(chat, tmp_path / "model")
    open_with(model, BOS, TURN)
    command = ["data", "show", "continue", f"init_from={model}", f"data.corpora.a.path={continued.parent}/a"]
    assert "reads a text as <s> [NLU] TEXT" in cli(*command, status=2).err
    assert "has the objective's special tokens" in cli(*command, "init_partial=true").err


def test_an_encoder_decoder_keeps_its_bos_and_its_start_under_another_recipe(cli, continued, tmp_path):
    model = exported(tmp_path, "bart-tiny")
    edit_config(model, decoder_start_token_id=TURN)
    _, rows = shown(cli, "t5-tiny", f"init_from={model}", "data.seq_len=32", corpus(model, tmp_path / "a"))
    assert {(row["source"]["ids"][0], *row["tokens"]["ids"][:2]) for row in rows} == {(BOS, TURN, BOS)}


def test_a_fine_tuning_run_from_before_templates_keeps_its_ids(tmp_path):
    """It did not read this setting of its model's tokenizer."""
    run = shutil.copytree(Path(__file__).parents[1] / "stored/writing", tmp_path / "run")
    settings = read(run / "origin/tokenizer_config.json") | {"tokenizer_class": "GPT2Tokenizer"}
    (run / "origin/tokenizer_config.json").write_text(json.dumps(settings | {"add_prefix_space": True}))
    (score,) = llm.load_model(run).score(TEXT)
    assert score.log_probability == pytest.approx(-72.3681, abs=1e-3)
