"""`llm train`."""

import contextlib
import datetime
import functools
from typing import TYPE_CHECKING, Any

from llm import hosts, storage
from llm.cli import console, options
from llm.errors import Preempted, first_few
from llm.training.interrupt import deferred_signals

if TYPE_CHECKING:
    from llm.experiment.recipe import Recipe

_SHOWN_CORPORA = 40


def train(
    recipe: options.RecipeName,
    out: options.RunFolder,
    overrides: options.Overrides = None,
    until: options.Until = None,
) -> None:
    """Start a run, or resume the one in --out."""
    from llm.experiment.load import load_recipe

    run(load_recipe(recipe, overrides or (), out=out), out, until)


def run(recipe: "Recipe", out: str, until: int | None) -> None:
    from llm.experiment.run import Run

    with deferred_signals() as interrupted, contextlib.ExitStack() as stack:
        from llm.experiment.train import train  # importing JAX takes seconds

        if interrupted() and hosts.count() == 1:  # several hosts decide together, later
            raise Preempted("Stopped before training. Run the same command to go on.")

        @functools.cache
        def progress() -> tuple[int, int, Any]:
            """How many steps there are depends on the run's past, so it is known only once that has begun."""
            steps = Run(storage.resolve(out)).history(recipe).timeline
            last = min(steps.steps, until or steps.steps)
            return last, steps.tokens(last), stack.enter_context(console.progress(last))

        def show(record: dict[str, Any]) -> None:
            (last, tokens, update), step, rate = progress(), record["step"], record["tokens_per_second"]
            # Fine-tuning's rows are shorter than its recipe's limit.
            tokens = record["tokens"] * last / step if recipe.finetune else tokens
            left = datetime.timedelta(seconds=round((tokens - record["tokens"]) / rate))
            mfu = f"  MFU {record['mfu']:.0%}" if "mfu" in record else ""
            speed = f"{console.short(rate)} tokens/s{mfu}"
            record = {key: float("nan") if value is None else value for key, value in record.items()}
            update(step, f"step {step}/{last}  loss {record['loss']:.3f}  {speed}  {left} left")
            if results := _validation(record, recipe):
                console.say(f"validation at step {step}: {', '.join(results)}")

        train(recipe, out, until=until, on_log=show)


def _validation(record: dict[str, Any], recipe: "Recipe") -> list[str]:
    tasks, corpora = [], []
    for key, value in record.items():
        name, _, metric = key.removeprefix("eval/").rpartition("/")
        if key.startswith("eval/") and (recipe.finetune or name in recipe.eval.tasks):
            tasks.append(f"{name} " * (not recipe.finetune) + f"{metric} {value:.4f}")
        elif key.startswith("eval/") and metric == "loss":
            corpora.append(f"{name} {value:.3f}{_remark(record, key[:-4])}")
    return first_few(corpora, _SHOWN_CORPORA) + tasks


def _remark(record: dict[str, Any], prefix: str) -> str:
    remarks = {
        "bits_per_byte": " ({:.2f} bits/byte)",
        "sentence_accuracy": " ({:.0%} of sentences right)",
        "discriminator_loss": " (discriminator {:.3f})",
    }
    return "".join(
        text.format(record[prefix + key]) for key, text in remarks.items() if prefix + key in record
    )
