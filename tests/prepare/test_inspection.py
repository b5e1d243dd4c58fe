import shutil
from pathlib import Path

import numpy as np
import pytest

from llm.prepare import inspection
from llm.tokenizer import load_tokenizer, training
from testing.synthetic import prepare_texts
from tests.helpers import stories

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("paired", [False, True])
def test_stats_equal_numpys(cli, tmp_path, monkeypatch, paired):
    monkeypatch.setattr(inspection, "_ENTRIES", 8)
    texts = [text + "é" for text in stories(300, 0)]
    prepare_texts(texts, load_tokenizer("bytes"), tmp_path, paired=paired, part_bytes=4000)
    stats, sizes = cli("data", "stats", tmp_path, "--json").json, np.array([len(t.encode()) for t in texts])
    assert (stats["documents"], stats["bytes"]) == (300 // (1 + paired), sizes.sum())
    assert stats["bytes_per_token"] == sizes.sum() / (sizes + 1).sum() == stats["bytes"] / stats["tokens"]
    sides = {"lengths": sizes[::2], "target_lengths": sizes[1::2]} if paired else {"lengths": sizes}
    for name, lengths in sides.items():
        expected = {f"p{p}": np.percentile(lengths, p, method="inverted_cdf") for p in (1, 10, 50, 90, 99)}
        assert stats[name] == expected | {"mean": lengths.mean(), "min": lengths.min(), "max": lengths.max()}
    assert f"{stats['tokens']:,}" in cli("data", "stats", tmp_path).out


@pytest.mark.parametrize("name", ["corpus", "checksummed"])
def test_stored_corpora_are_intact(cli, name):
    assert cli("data", "verify", STORED / name, "--json").json["damaged"] == []


def test_verify_names_every_damaged_file(cli, workspace, tmp_path):
    corpus = shutil.copytree(workspace / "big", tmp_path / "copy")
    assert "intact" in cli("data", "verify", corpus).out
    names = ["tokenizer.model", "00000.checksums", "00001.tokens", "00001.index"]
    (corpus / names[0]).write_bytes(training.train_sentencepiece(stories(100, 5), 420))
    for name in names[1:]:
        data = (corpus / name).read_bytes()
        (corpus / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    faults = cli("data", "verify", corpus, "--json", status=2).json["damaged"]
    assert [fault.split()[0] for fault in faults] == [str(corpus / name) for name in names]
