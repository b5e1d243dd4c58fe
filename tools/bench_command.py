"""Benchmarks `llm train` as users run it: how soon it starts, and how much of the bare step's rate it keeps.

python -m tools.bench_command bench-small
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from llm.training.metrics import read_log
from tools import bench_train

LLM = sys.executable, "-m", "llm"
_TURN = 5  # steps


def _seconds(*command: str) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def _to_first_step(command: list[str], run: Path, step: int) -> float:
    started = time.time()
    subprocess.run([*command, f"--until={step}"], check=True, stderr=subprocess.DEVNULL)
    return read_log(run)[-1]["time"] - started


def _share_of_bare_rate(command: list[str], run: Path, bare: bench_train.Side) -> float:
    """They take turns. The command is stopped in the other's, so a save's threads cannot slow that down."""
    done = len(read_log(run))
    turns = [bare.ask(f"train {_TURN}")["seconds"]]
    pauses = []
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while len(read_log(run)) == done and process.poll() is None:
                time.sleep(0.2)
            time.sleep(turns[-1])
            while process.poll() is None:
                process.send_signal(signal.SIGSTOP)
                stopped = time.time()
                turns.append(bare.ask(f"train {_TURN}")["seconds"])
                pauses.append((stopped, time.time()))
                process.send_signal(signal.SIGCONT)
                time.sleep(turns[-1])
        finally:
            process.kill()
    if process.returncode:
        raise SystemExit(f"This failed: {' '.join(command)}")
    first, *_, last = read_log(run)[done:]
    paused = sum(end - start for start, end in pauses if first["time"] < start < last["time"])
    seconds = (last["time"] - first["time"] - paused) / (last["step"] - first["step"])
    return statistics.mean(turns) / _TURN / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe", nargs="+", help="a recipe, and overrides")
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--save-every", type=int, default=50)
    options = parser.parse_args()
    print(f"llm --help: {statistics.median(_seconds(*LLM, '--help') for _ in range(5)):.2f} s")
    settings = [f"train.steps={options.steps}", f"checkpoint.every={options.save_every}", "log.every=1"]
    with bench_train.prepared([*options.recipe, *settings, "eval.every=0"], weights=False) as bench:
        run = bench.weights.with_name("run")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(run.with_name("cache"))
        command = [*LLM, "train", *bench.recipe, f"--out={run}"]
        print(f"To the end of the first step, with an empty cache: {_to_first_step(command, run, 1):.1f} s")
        resumes = [_to_first_step(command, run, step) for step in (2, 3, 4)]
        print(f"The same on resuming: {statistics.median(resumes):.1f} s", flush=True)
        with bench.side("llm") as bare:
            print(f"With logging and saving: {_share_of_bare_rate(command, run, bare):.3f} of the bare rate")


if __name__ == "__main__":
    main()
