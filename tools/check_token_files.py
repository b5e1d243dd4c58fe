"""How often a token file is refused with another tokenizer than its own, and with its own.

python -m tools.check_token_files web.jsonl.gz books.jsonl.gz multilingual.jsonl.gz
"""

import argparse
import collections
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llm.errors import UserError
from llm.readers import tokens
from llm.readers.inputs import Texts, open_inputs
from llm.tokenizer import Tokenizer, load_tokenizer

TOKENIZERS = (
    "hf:openai-community/gpt2",
    "hf:FacebookAI/roberta-base",
    "hf:EleutherAI/pythia-70m",
    "hf:HuggingFaceTB/SmolLM2-135M",
    "hf:google-t5/t5-small",
    "hf:google-bert/bert-base-uncased",
)
CHARACTERS = 30_000


def samples(name: str, count: int) -> Iterator[list[str]]:
    """Runs of documents of about `CHARACTERS`, from evenly spaced positions in the file."""
    texts = list(Texts(open_inputs([name])))
    for start in np.linspace(0, len(texts), count, endpoint=False, dtype=int):
        sizes = itertools.accumulate(map(len, texts[start:]))
        taken = 1 + sum(size < CHARACTERS for size in sizes)
        yield [text[:CHARACTERS] for text in texts[start : start + taken]]


def outcome(path: Path, tokenizer: Tokenizer) -> str:
    try:
        open_inputs([str(path)], tokens=lambda found: tokens.open_token_files(found, tokenizer, "uint32"))
    except UserError as error:
        return "refused by the round trip" if "encoded again" in str(error) else "refused by the range"
    return "accepted"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--samples", type=int, default=8, help="of each input")
    parser.add_argument("--tokenizers", nargs="+", default=TOKENIZERS)
    options = parser.parse_args()
    tokenizers = {name: load_tokenizer(name) for name in options.tokenizers}
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sample.bin")
        for name in options.inputs:
            for sample, (maker, made) in itertools.product(
                samples(name, options.samples), tokenizers.items()
            ):
                ids = [i for text in sample for i in (*made.encode(text).tolist(), made.eos)]
                np.array(ids, "<u4").tofile(path)
                for reader, tokenizer in tokenizers.items():
                    result = outcome(path, tokenizer)
                    counts["right" if reader == maker else "wrong", result] += 1
                    if (result == "accepted") != (reader == maker):
                        print(f"{result}: {name}, made by {maker}, read by {reader}")
    for (pairing, result), count in sorted(counts.items()):
        print(f"{pairing} tokenizer, {result}: {count}")


if __name__ == "__main__":
    main()
