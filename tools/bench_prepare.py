"""Benchmarks `llm data prepare` on one and two cores against the bare tokenizer, at two sizes of input.

The command is timed whole, with its start-up. The bare library is timed on text that is already in memory.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from llm.cli.console import print_table

CORES = sorted(os.sched_getaffinity(0))


def write_input(sources: list[str], path: Path, size: int) -> int:
    """Repeats the documents up to `size` bytes of text, and returns how many that took."""
    from llm.quickstart import write_python_text
    from llm.readers.inputs import Texts, open_inputs

    sources = sources or [str(write_python_text(path.parent / "python")["docstrings"])]
    texts = [
        (json.dumps({"text": t}, ensure_ascii=False), len(t.encode())) for t in Texts(open_inputs(sources))
    ]
    with path.open("w", encoding="utf-8") as file:
        for count, (line, length) in enumerate(itertools.cycle(texts), 1):
            file.write(line + "\n")
            size -= length
            if size <= 0:
                return count
    raise ValueError("no text")


def bare(tokenizer: str, path: Path) -> float:
    """Seconds for the library's quickest way from each document to its ids."""
    import numpy as np

    from llm.tokenizer import SentencePiece, huggingface, load_tokenizer

    os.sched_setaffinity(0, CORES[:1])
    loaded, seconds = load_tokenizer(tokenizer), 0.0

    def encode(text: str) -> object:
        encoding = loaded._library.encode(text, **loaded._options)
        return np.from_dlpack(encoding.ids_dlpack) if huggingface._COMPILES else encoding.ids

    call = loaded._processor.encode_as_numpy if isinstance(loaded, SentencePiece) else encode
    with path.open("rb") as file:
        while texts := [json.loads(line)["text"] for line in file.readlines(1 << 22)]:
            started = time.perf_counter()
            for text in texts:
                call(text)
            seconds += time.perf_counter() - started
    return seconds


def command(tokenizer: str, path: Path, cores: int, documents: int) -> tuple[float, int, bytes]:
    """Seconds, the peak resident bytes of the largest process, and the manifest."""
    out = path.with_name("corpus")
    words = [sys.executable, "-m", "llm", "data", "prepare", path, "--tokenizer", tokenizer, "--out", out]
    os.sched_setaffinity(0, CORES[:cores])
    started = time.perf_counter()
    with subprocess.Popen([*words, "--json"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        result, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    seconds, manifest = time.perf_counter() - started, (out / "corpus.json").read_bytes()
    os.sched_setaffinity(0, CORES)
    assert json.loads(result)["documents"] == documents
    shutil.rmtree(out)
    return seconds, 1024 * usage.ru_maxrss, manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", help="text to repeat; default: Python's docstrings")
    parser.add_argument("--tokenizer", default="hf:openai-community/gpt2")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    table = [("Text", "bare MB/s", "one core", "of bare", "two cores", "of one", "peak MB: one", "two")]
    # This process stays small, since a child's peak counts its parent's size.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        for size in arguments.megabytes:
            path, rounds = Path(folder, "text.jsonl"), []
            documents = pool.submit(write_input, arguments.inputs, path, size * 10**6).result()
            for _ in range(arguments.rounds):
                library = pool.submit(bare, arguments.tokenizer, path).result()
                one, two = (command(arguments.tokenizer, path, cores, documents) for cores in (1, 2))
                assert one[2] == two[2], "the corpus depends on the workers"
                speeds = size / library, size / one[0], library / one[0], size / two[0], one[0] / two[0]
                rounds.append((*speeds, one[1] / 1e6, two[1] / 1e6))
            medians = map(statistics.median, zip(*rounds, strict=True))
            table.append((f"{size:,} MB", *(f"{value:.3g}" for value in medians)))
    print_table(table)


if __name__ == "__main__":
    main()
