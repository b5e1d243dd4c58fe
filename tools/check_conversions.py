"""Imports released models, compares them with transformers on real text, and exports them again.

    python -m tools.check_conversions TEXT.jsonl.gz [NAME...]

Prints a row of the table in docs/benchmarks.md for each. Needs the `torch` extra and the model hub.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from llm.readers.inputs import Texts, open_inputs
from testing.references import round_trip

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


def sample(path: str) -> list[str]:
    """The starts of four documents, of such different lengths that a batch of them has padding."""
    documents = (text for text in Texts(open_inputs([path])) if len(text) > 1000)
    return [
        text[:size].rstrip()
        for text, size in zip(itertools.islice(documents, 4), (1000, 400, 150, 40), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("names", nargs="*", default=RELEASED)
    arguments = parser.parse_args()
    texts, passed = sample(arguments.text), True
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            class_name, report, same = round_trip(f"hf:{name}", texts, Path(scratch))
        outputs = report.outputs.values()
        worst = max(outputs, key=lambda each: each.difference / each.largest)
        agreeing = f"{sum(x.places - x.other_argmax for x in outputs)} of {sum(x.places for x in outputs)}"
        figures = f"{worst.difference:.1e} | {worst.difference / worst.largest:.1e} | {agreeing}"
        problems = "" if same else " OTHER TENSORS"
        if not report.same_ids:
            problems += " OTHER IDS"
        print(f"| {name} | {class_name} | {figures} |{problems}", flush=True)
        passed &= same and report.agrees and bool(report.same_ids)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
