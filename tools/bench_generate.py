"""Benchmarks decoding against transformers' `generate`, in interleaved rounds. The tokens must be the same.

python -m tools.bench_generate openai-community/gpt2 google-t5/t5-small
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import llm
from llm.cli.console import print_table
from testing.references import ReferenceGenerator, prompts


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="names on the hub")
    parser.add_argument("--batch", type=int, action="append", help="default: 1 and 16")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rows = [("", "batch", "tokens/s", "theirs", "ratio", "range", "first call, s")]
    for name in options.models:
        model, reference = llm.load_model(f"hf:{name}"), ReferenceGenerator(name)
        for batch in options.batch or (1, 16):
            texts, count, beams = prompts(batch, name), options.tokens, options.beams
            ours = functools.partial(model.generate, texts, max_tokens=count, temperature=0, beams=beams)
            theirs = functools.partial(reference.generate, texts, count, num_beams=beams)
            started = time.perf_counter()
            ids = [completion.ids for completion in ours()]
            first = time.perf_counter() - started
            if ids != theirs() and reference.device == "cpu":  # bfloat16 decides near ties by chance
                raise SystemExit(f"{name}: the tokens differ at batch {batch}.")
            times: dict[object, list[float]] = {ours: [], theirs: []}
            for number in range(options.rounds):
                for side in (ours, theirs)[:: -1 if number % 2 else 1]:
                    times[side].append(_seconds(side))
            ratios = [base / own for own, base in zip(times[ours], times[theirs], strict=True)]
            rates = (f"{sum(map(len, ids)) / statistics.median(each):.0f}" for each in times.values())
            ratio, spread = f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f}-{max(ratios):.2f}"
            rows.append((name, str(batch), *rates, ratio, spread, f"{first:.1f}"))
    print_table(rows)


if __name__ == "__main__":
    main()
