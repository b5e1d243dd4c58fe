"""Benchmarks checkpointing, on Linux: the host memory that a save takes, and whether many saves leak any."""

import argparse
import contextlib
import gc
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from llm.cli.console import size
from llm.distributed.host_memory import release_freed
from tools.memory import peak_resident, reset_peak, resident

BOUND = 1.5  # times the state's size, that a save may add


def state(recipe: str, *overrides: str) -> dict[str, Any]:
    """Weights and AdamW's two moments, of random values."""
    import jax
    import numpy as np

    from llm import load_recipe
    from llm.config.recipe import model_config
    from llm.model import transformer

    shapes = transformer.shapes(model_config(load_recipe(recipe, overrides)))
    generator = np.random.default_rng(0)

    def tree() -> Any:
        return jax.tree.map(
            lambda like: jax.numpy.array(generator.standard_normal(like.shape, np.float32)), shapes
        )

    return {"params": tree(), "optimizer": {"mean": tree(), "square": tree()}}


def measure(saves: int, *recipe: str) -> tuple[int, int, list[int]]:
    """The state's size, the most that a save added, and the memory after each save."""
    import jax

    from llm.checkpoint.saving import Saver

    trees, after = state(*recipe), []
    step = jax.jit(lambda trees: jax.tree.map(lambda x: x * 1.001, trees), donate_argnums=0)
    trees = jax.block_until_ready(step(trees))
    gc.collect()
    release_freed()
    reset_peak()
    before = resident()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Saver(Path(folder))) as saver:
        for number in range(1, saves + 1):
            saver.save(number, trees)
            trees = jax.block_until_ready(step(trees))  # training goes on, so the save needs its own copy
            saver.wait()
            after.append(resident() - before)
    return sum(x.nbytes for x in jax.tree.leaves(trees)), peak_resident() - before, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few saves of a small state, with no verdict")
    quick = parser.parse_args().quick
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        whole, peak, _ = pool.submit(measure, 3, "bench-small" if quick else "gpt2-124m").result()
        print(f"A state of {size(whole)}: saving holds {size(peak)} more, {peak / whole:.2f} times as much.")
        saves = 8 if quick else 200
        small, _, after = pool.submit(measure, saves, "bench-small").result()
    quarters = [statistics.median(after[n * saves // 4 : (n + 1) * saves // 4]) for n in range(4)]
    growth = (quarters[3] - quarters[1]) / (saves / 2)
    print(f"{saves} saves of {size(small)}: {', '.join(size(round(q)) for q in quarters)} held, by quarter.")
    print(f"From the second quarter to the last, each save added {growth / 1000:.0f} kB.")
    sys.exit(not quick and peak > BOUND * whole)


if __name__ == "__main__":
    main()
