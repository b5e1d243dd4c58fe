"""On real text, from the folder that LLM_TEST_DATA names."""

import gzip
import json
import os
from pathlib import Path

import pytest

from llm import quickstart
from llm.tokenizer import load_tokenizer
from llm.tokenizer.huggingface import HuggingFace, specification

pytestmark = pytest.mark.real_data
NAMES = ["books", "wikipedia", "web_c4", "web_noisy", "multilingual"]


def source(name):
    return Path(os.environ["LLM_TEST_DATA"]) / "corpora" / f"{name}.jsonl.gz"


@pytest.mark.parametrize("algorithm", ["bpe", pytest.param("unigram", marks=pytest.mark.thorough)])
def test_real_text_round_trips_through_a_corpus(cli, tmp_path, algorithm):
    tokenizer = tmp_path / "tokenizer.model"
    flags = ["--vocab-size", 4000, "--algorithm", algorithm, "--sample-chars", 2_000_000]
    cli("tokenizer", "train", *map(source, NAMES), *flags, "--out", tokenizer)
    exported = HuggingFace(json.dumps(specification(load_tokenizer(str(tokenizer)))), "</s>", "exported")
    for name in NAMES:
        cli("data", "prepare", source(name), "--tokenizer", tokenizer, "--out", tmp_path / name)
        texts = [
            text
            for line in gzip.decompress(source(name).read_bytes()).splitlines()
            if (text := json.loads(line)["text"])
        ]
        lines = [json.loads(line) for line in cli("data", "cat", tmp_path / name).out.splitlines()]
        assert [line["text"] for line in lines] == texts
        assert all(exported.encode(line["text"]).tolist() == line["ids"] for line in lines)
        if (name, algorithm) == ("wikipedia", "bpe"):  # its long articles are encoded in pieces
            whole = load_tokenizer(str(tokenizer))._encode
            assert all(line["ids"] == whole(line["text"]) for line in lines)


def test_a_mixture_of_real_corpora_learns_more_than_token_frequencies(cli, tmp_path):
    names, tokenizer = NAMES[:3], tmp_path / "tokenizer.model"
    cli("tokenizer", "train", *map(source, names), "--vocab-size", 1000, "--out", tokenizer)
    for name in names:
        cli("data", "prepare", source(name), "--tokenizer", tokenizer, "--out", tmp_path / name)
    corpora = [f"data.corpora.{name}.path={tmp_path / name}" for name in names]
    settings = ["train.steps=400", "mesh={fsdp: 2, tensor: 2}"]
    cli("train", "llama-tiny", *corpora, *settings, "--out", tmp_path / "run")
    results = quickstart.results(tmp_path / "run")
    assert list(results) == names
    assert all(loss < entropy - 0.5 for loss, entropy in results.values()), results
