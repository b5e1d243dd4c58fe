"""Draws a sweep's held-out loss against size, and against position in the context, for each kind of block.

python -m tools.context_curves SWEEP --picture docs/lstm.png
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from llm.cli.console import print_table
from llm.data.corpus import Corpus
from llm.inference.engine import LogprobQuery, ModelInput
from llm.inference.loading import load_engine
from llm.scaling.folder import SweepFolder, SweepRun
from llm.scaling.plots import LogTicks, count_label

_NAMES = {"serial": "Transformer", "elman": "Elman", "gru": "GRU", "lstm": "LSTM"}


def best_runs(folder: SweepFolder) -> dict[tuple[str, int], tuple[float, SweepRun]]:
    """For each block and width: the lowest loss, and its run."""
    found = {}
    for entry in folder.entries().values():
        if (outcome := folder.outcome(entry)) and outcome.status == "finished":
            model, loss = entry.recipe.model, entry.loss(outcome.evaluations[-1])
            key = _NAMES.get(model.last.block, model.last.block), model.width
            if key not in found or loss < found[key][0]:
                found[key] = loss, entry
    return dict(sorted(found.items()))


def windows(entry: SweepRun, most: int) -> np.ndarray:
    """From inside held-out documents. They overlap, so that all positions predict much the same tokens."""
    length, found = entry.recipe.data.seq_len + 1, []
    for name in entry.weights:
        corpus = Corpus(entry.recipe.data.corpora[name].path)
        for start, end, _ in corpus.evaluated.tolist():
            ids = corpus.read(start, end)
            found += [ids[n : n + length] for n in range(len(ids) - length)]
    return np.array([found[n] for n in np.random.default_rng(0).permutation(len(found))[:most]])


def by_position(run: Path, sequences: np.ndarray) -> np.ndarray:
    """The mean loss after 1, 2, ... tokens."""
    questions = [
        LogprobQuery(ModelInput(tuple(ids[:-1])), range(len(ids) - 1), ids[1:]) for ids in sequences.tolist()
    ]
    answers = load_engine(run).logprobs(questions, 1)
    return -np.mean([[step.log_probability for step in steps] for _, steps in answers], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep")
    parser.add_argument("--picture", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=4096)
    options = parser.parse_args()
    folder = SweepFolder(options.sweep)
    runs = best_runs(folder)
    sequences = windows(next(iter(runs.values()))[1], options.windows)
    length = sequences.shape[1] - 1
    spans = list(itertools.pairwise([*(2**n for n in range((length - 1).bit_length())), length + 1]))

    figure = Figure((9, 3.6), layout="constrained")
    sizes, positions = figure.subplots(1, 2)
    table = [("Block", "Width", "Parameters", "Rate", "Loss", *(f"{a}-{b - 1}" for a, b in spans))]
    for colour, (block, group) in enumerate(itertools.groupby(runs, lambda key: key[0])):
        own = [runs[key] for key in group]
        counts = [entry.non_embedding_parameters for _, entry in own]
        sizes.plot(counts, [loss for loss, _ in own], f"o-C{colour}", label=block)
        for rank, (loss, entry) in enumerate(own, 1):
            losses, recipe = by_position(folder.run(entry), sequences), entry.recipe
            means, label = [losses[a - 1 : b - 1].mean() for a, b in spans], count_label(counts[rank - 1])
            middles = [(a * (b - 1)) ** 0.5 for a, b in spans]
            positions.plot(middles, means, f".-C{colour}", alpha=rank / len(own), label=f"{block}, {label}")
            facts = block, str(recipe.model.width), label, f"{recipe.optimizer.learning_rate:g}"
            table.append((*facts, *(f"{x:.3f}" for x in (loss, *means))))
    for axes, label in ((sizes, "Parameters, without embeddings"), (positions, "Tokens of context")):
        axes.set(xscale="log", xlabel=label, ylabel="Held-out loss, nats")
        axes.xaxis.set(major_locator=LogTicks(), minor_formatter=ticker.NullFormatter())
        axes.xaxis.set_major_formatter(count_label)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(options.picture, dpi=100, metadata={"Software": None})
    print_table(table)


if __name__ == "__main__":
    main()
