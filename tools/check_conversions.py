"""Imports released models, compares them with transformers on real text, and exports them again.

    python -m tools.check_conversions TEXT.jsonl.gz [NAME...]

Prints a row of the table in docs/conversion.md for each. Needs the `torch` extra and the model hub.
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from llm.convert import exporting, verify
from llm.convert.job import Options, convert
from llm.convert.opening import open_model
from llm.readers.inputs import Texts, open_inputs

RELEASED = (
    "openai-community/openai-gpt",
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilbert-base-cased-distilled-squad",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "albert/albert-base-v2",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "facebook/bart-base",
)


class Result(NamedTuple):
    class_name: str
    report: verify.Report
    same_tensors: bool


def sample(path: str) -> list[str]:
    """The starts of four documents, of such different lengths that a batch of them has padding."""
    documents = (text for text in Texts(open_inputs([path])) if len(text) > 1000)
    return [
        text[:size].rstrip()
        for text, size in zip(itertools.islice(documents, 4), (1000, 400, 150, 40), strict=True)
    ]


def tensors(folder: Path) -> dict[str, tuple[object, ...]]:
    """As another reader sees them: each one's type, shape and bytes."""
    return {
        name: (x.dtype, x.shape, hash(x.reshape(-1).view(torch.uint8).numpy().tobytes()))
        for path in folder.glob("*.safetensors")
        for name, x in safetensors.torch.load_file(path).items()
    }


def check(location: str, texts: Sequence[str], scratch: Path) -> Result:
    """Leaves `scratch/native`, and the export from that, `scratch/hf`."""
    original = open_model(location)
    convert(original, scratch / "native", Options("native"))
    ours = open_model(scratch / "native")
    convert(ours, scratch / "hf", Options("hf"))
    name = exporting.plan(ours).class_name
    report = verify.compare(ours, original.folder, name, texts)
    return Result(name, report, tensors(scratch / "hf") == tensors(original.folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("names", nargs="*", default=RELEASED)
    arguments = parser.parse_args()
    texts, passed = sample(arguments.text), True
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            class_name, report, same = check(f"hf:{name}", texts, Path(scratch))
        outputs = report.outputs.values()
        worst = max(outputs, key=lambda each: each.difference / each.largest)
        agreeing = f"{sum(x.places - x.other_argmax for x in outputs)} of {sum(x.places for x in outputs)}"
        figures = f"{worst.difference:.1e} | {worst.difference / worst.largest:.1e} | {agreeing}"
        problems = " OTHER TENSORS" * (not same) + " OTHER IDS" * (not report.same_ids)
        print(f"| {name} | {class_name} | {figures} |{problems}", flush=True)
        passed &= same and report.agrees and bool(report.same_ids)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
