"""Shows the divergence monitor on real text: no healthy run stops, and one that blows up does.

python -m tools.false_alarms DATA [RECIPE...]

Each tiny recipe trains as shipped, then with another corpus, a quarter of the batch and its peak rate again,
and at last at a rate of 3. Two of them are also fine-tuned in tiny batches, until they know the examples.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import llm
from llm.cli import main as command
from llm.cli.console import print_table
from llm.config import loader
from llm.readers.inputs import Texts, open_inputs
from llm.tokenizer import load_tokenizer
from llm.training.divergence import DivergenceMonitor
from testing.synthetic import prepare_texts
from tools import curves

FINE_TUNED = ("bert-tiny", "gpt-tiny")
STRETCH = 40  # steps after each change


def watched(*arguments: object) -> tuple[int, int]:
    """A command's exit status, and the most bad steps in a row."""
    longest, update = 0, DivergenceMonitor.update

    def spy(monitor: DivergenceMonitor, *values: float) -> bool:
        nonlocal longest
        try:
            return update(monitor, *values)
        finally:
            longest = max(longest, monitor.health.bad_in_a_row)

    with mock.patch.object(DivergenceMonitor, "update", spy):
        try:
            command([str(argument) for argument in arguments])
        except SystemExit as stop:
            assert stop.code in (0, 1), f"{arguments} ended with {stop.code}"
            return stop.code, longest
    raise AssertionError("A command always exits.")


def pretraining(name: str, folder: Path) -> list[tuple[int, int]]:
    """Each stretch ends the run, where the monitor is least patient."""
    recipe = llm.load_recipe(name)
    paired = recipe.objective.kind == "pairs" or name == "xlm-tiny"
    first, second = ("pairs", "reversed") if paired else ("books", "multilingual")
    steps = recipe.train.steps or 200

    def corpora(*weights: int) -> str:
        entries = zip((first, second), weights, strict=True)
        return "data.corpora=" + json.dumps({x: {"path": str(folder / x), "weight": n} for x, n in entries})

    changes = (
        [corpora(1, 0), "eval.every=0", "log.every=1000"],
        [corpora(1, 9)],
        [f"train.batch_size={recipe.train.batch_size // 4}", "train.microbatch_size=null"],
        ["schedule={kind: constant}"],
        ["optimizer.learning_rate=3"],
    )
    settings, outcomes = [], []
    for number, change in enumerate(changes):
        settings += change
        length = f"train.steps={steps + number * STRETCH}"
        outcomes.append(watched("train", name, *settings, length, "--out", folder / name))
    return outcomes


def fine_tuning(model: Path, data: Path, folder: Path) -> Iterator[tuple[str, tuple[int, int]]]:
    sst2, stsb = (data / "eval" / name for name in ("sst2/dev.tsv", "stsb/stsb-en-train.csv"))
    (folder / "classify.tsv").write_text("".join(sst2.read_text().splitlines(keepends=True)[:65]))
    (folder / "regress.csv").write_text("a,b,score\n" + "".join(stsb.read_text().splitlines(True)[:64]))
    for task, file in (("classify", "classify.tsv"), ("regress", "regress.csv")):
        for batch in (1, 4):
            settings = [f"train.batch_size={batch}", "finetune.epochs=20", "optimizer.learning_rate=1e-3"]
            settings += ["log.every=1000", "--task", task, "--train", str(folder / file)]
            out = folder / f"{model.name}-{task}-{batch}"
            yield f"{model.name}, {task}, batch {batch}", watched("finetune", model, *settings, "--out", out)


def make_corpora(data: Path, folder: Path) -> None:
    curves.make_corpora(data, folder, 1024)
    tokenizer = load_tokenizer(str(folder / "tokenizer.model"))
    other = open_inputs([str(data / "corpora/multilingual.jsonl.gz")])
    prepare_texts(Texts(other), tokenizer, folder / "multilingual")
    german, english = ([str(data / f"eval/multi30k/train.{language}.gz")] for language in ("de", "en"))
    pairs = Texts(open_inputs(german, targets=english))
    prepare_texts(pairs, tokenizer, folder / "reversed", paired=True)


def _cells(outcomes: Sequence[tuple[int, int]]) -> list[str]:
    return [f"{longest}, stopped" if status else str(longest) for status, longest in outcomes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of real text; see docs/development.md")
    parser.add_argument("recipes", nargs="*", help="default: every tiny recipe")
    options = parser.parse_args()
    names = options.recipes or [name for name in loader.bundled_recipes() if name.endswith("-tiny")]
    trained, tuned = {}, {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        make_corpora(options.data, folder)
        for name in names:
            trained[name] = pretraining(name, folder)
            if name in FINE_TUNED:
                tuned |= fine_tuning(folder / name, options.data, folder)
    print("The most bad steps in a row:")
    header = ("Recipe", "As shipped", "Mixture", "Batch", "Rate", "A rate of 3")
    print_table([header, *((name, *_cells(outcomes)) for name, outcomes in trained.items())])
    if tuned:
        print_table([(name, *_cells([outcome])) for name, outcome in tuned.items()])
    healthy = [*(outcome for outcomes in trained.values() for outcome in outcomes[:-1]), *tuned.values()]
    if any(status for status, _ in healthy):
        raise SystemExit("A healthy run was stopped.")


if __name__ == "__main__":
    main()
