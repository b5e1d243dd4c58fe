"""`llm train`.

`llm finetune`.

`llm status` and `llm prune`.

`llm recipes`.

`llm quickstart`: the real commands, one after another, from raw text to a sample.
"""

import contextlib
import datetime
import functools
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm import storage
from llm.cli import console, options
from llm.config.finetune import TaskName
from llm.distributed import hosts
from llm.distributed.hosts import deferred_signals
from llm.errors import Preempted, UserError, expand_home, first_few, local_path

if TYPE_CHECKING:
    from llm.config.recipe import Recipe


_SHOWN_CORPORA = 40

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run folder: on a disk, or gs://.")]


def train(
    recipe: options.RecipeName,
    out: options.RunFolder,
    overrides: options.Overrides = None,
    until: options.Until = None,
) -> None:
    """Start a run, or resume the one in --out."""
    from llm.api import load_recipe

    run(load_recipe(recipe, overrides or (), out=out), out, until)


def run(recipe: "Recipe", out: str, until: int | None) -> None:
    from llm.training.run_dir import Run

    with deferred_signals() as interrupted, contextlib.ExitStack() as stack:
        import llm.training.train  # it imports JAX, which takes seconds

        if interrupted() and hosts.count() == 1:  # several hosts decide together, later
            raise Preempted("Stopped before training. Run the same command to go on.")

        @functools.cache
        def progress() -> tuple[int, int, Any]:
            """How many steps there are depends on the run's past, so it is known only once that has begun."""
            steps = Run(storage.resolve(out)).history(recipe).batches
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

        llm.train(recipe, out, until=until, on_log=show)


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


def finetune(
    model: options.Model,
    task: Annotated[TaskName, typer.Option(help="What to learn.")],
    train: Annotated[list[str], typer.Option(metavar="FILE", help="Labelled examples. Repeatable.")],
    out: options.RunFolder,
    overrides: options.Overrides = None,
    valid: Annotated[
        options.Files, typer.Option(metavar="FILE", help="The examples that pick the best step.")
    ] = None,
    hold_out: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Use this share of --train as --valid, such as 0.1.")
    ] = None,
    train_target: Annotated[
        options.Files, typer.Option(metavar="FILE", help="The target or label of each line of --train.")
    ] = None,
    valid_target: Annotated[options.Files, typer.Option(metavar="FILE", help="The same for --valid.")] = None,
    text_field: options.TextFields = None,
    label_field: options.LabelField = None,
    encoding: options.OtherEncoding = None,
    special_tokens: options.SpecialTokens = None,
    lora: Annotated[
        int | None, typer.Option(min=1, metavar="RANK", help="Train only adapters of this rank.")
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(metavar="FILE", help="Default: finetuning/FAMILY, or finetuning/lora.")
    ] = None,
    step: options.Step = None,
    until: options.Until = None,
) -> None:
    """Teach a model a task from labelled files, or resume the run in --out."""
    from llm.api import finetuning_recipe, load_recipe
    from llm.config.loader import as_overrides
    from llm.config.schema import is_within

    if not recipe:
        adapts = lora or any(is_within(each.partition("=")[0], ["finetune.lora"]) for each in overrides or ())
        recipe = finetuning_recipe(model, bool(adapts), out)
    flags = {
        "task": task,
        "train_files": train,
        "train_targets": train_target,
        "valid_files": valid,
        "valid_targets": valid_target,
        "hold_out": hold_out,
        "text_fields": text_field,
        "label_field": label_field,
        "encoding": encoding,
        "special_tokens": special_tokens,
        "lora": lora and {"rank": lora},
        "from_step": step,
    }
    given = [f"init_from={model}", *as_overrides(finetune=flags), *(overrides or ())]
    run(load_recipe(recipe, given, out=out), out, until)


def status(run: RunArgument, as_json: options.Json = False) -> None:
    """Say whether a run is running, stopped, finished or diverged, and how far it is."""
    from llm.training.run_dir import run_status

    found = run_status(storage.resolve(run))
    if as_json:
        console.print_json(found._asdict())
        return
    rows = [
        ("State", found.state),
        ("Step", f"{found.step:,}" + (f" of {found.steps:,}" if found.steps else "")),
        ("Loss", "none" if found.loss is None else f"{found.loss:.4f}"),
        ("Checkpoints", _listed(found.checkpoints)),
    ]
    console.print_table(rows, left=2)


def prune(
    run: RunArgument,
    keep: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Delete all but the latest N checkpoints.")
    ] = None,
    milestones: Annotated[
        bool, typer.Option("--milestones", help="With --keep: delete those of checkpoint.keep_every too.")
    ] = False,
    set_aside: Annotated[
        bool,
        typer.Option("--set-aside", help="Delete set-aside/: damaged and diverged checkpoints, old logs."),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be deleted.")] = False,
    as_json: options.Json = False,
) -> None:
    """Delete old checkpoints. The newest healthy one and fine-tuning's best always stay."""
    if not keep and (milestones or not set_aside):
        raise UserError("Say what to delete: --keep N for all but the latest N checkpoints, or --set-aside.")
    from llm.checkpoint import files
    from llm.checkpoint.files import saved_steps
    from llm.distributed import runtime
    from llm.training import checkpoints
    from llm.training.run_dir import SET_ASIDE, Run

    runtime.stay_on_cpu()
    opened = Run(storage.resolve(run))
    saved = saved_steps(opened.checkpoints)
    if not saved and set_aside:
        raise UserError(f"{run} has no checkpoint outside {SET_ASIDE}/. To delete those, delete the run.")
    deleted = checkpoints.prunable(opened, saved, keep, milestones) if keep else []
    aside = sorted(storage.sizes(opened.folder / SET_ASIDE)) if set_aside else []
    if not dry_run:
        for step in deleted:
            files.delete(opened.checkpoints / str(step))
        for name in aside:
            storage.remove_tree(opened.folder / SET_ASIDE / name)
    kept = [step for step in saved if step not in deleted]
    if as_json:
        console.print_json({"deleted": deleted, "kept": kept, "set_aside": aside})
    else:
        names = _listed([*deleted, *(f"{SET_ASIDE}/{name}" for name in aside)])
        print(
            f"{'Would delete' if dry_run else 'Deleted'}: {console.printable(names)}\nKept: {_listed(kept)}"
        )


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items)) or "none"


def recipes(as_json: options.Json = False) -> None:
    """List the bundled recipes."""
    from llm.config.loader import BUNDLED

    entries = json.loads((BUNDLED / "index.json").read_text())
    if as_json:
        console.print_json(entries)
    else:
        rows = []
        for entry in entries:
            size = console.short(entry["parameters"]) if entry["parameters"] else "init_from's"
            rows.append((entry["name"], entry["family"], size))
        console.print_table([("Recipe", "Family", "Parameters"), *rows], left=2)


def quickstart(
    context: typer.Context,
    out: Annotated[str, typer.Option(metavar="DIR", help="Where everything goes. The run is DIR/run.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT", help="Your text. Default: text from Python itself."),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Train for this many steps.")] = None,
    text_field: options.TextField = None,
    encoding: options.Encoding = "utf-8",
    special_tokens: options.SpecialTokens = None,
) -> None:
    """Go from raw text to a trained model and a sample, in a few minutes on a CPU."""
    from llm import quickstart
    from llm.data.corpus_format import MANIFEST, UNFINISHED
    from llm.quickstart import write_python_text
    from llm.tokenizer.training import VocabularyTooLarge

    def run(*arguments: object) -> None:
        words = [str(argument) for argument in arguments]
        console.say(f"\n$ {shlex.join(['llm', *words])}")
        root = context.find_root().command
        with root.make_context("llm", words) as inner:
            root.invoke(inner)

    folder = local_path(out)
    tokenizer, recipe = folder / quickstart.TOKENIZER, folder / "recipe.yaml"
    if around := [
        name for name in inputs or () if Path(expand_home(name)).resolve() in folder.resolve().parents
    ]:
        raise UserError(
            f"{out} is inside the input {around[0]}, and would be read as text. Choose another --out."
        )
    survey = quickstart.survey(inputs, text_field, encoding, special_tokens) if inputs else quickstart.PYTHON
    quickstart.claim(folder, inputs, text_field, encoding, parse=special_tokens == "parse")
    given = {
        "--text-field": (text_field, None),
        "--encoding": (encoding, "utf-8"),
        "--special-tokens": (special_tokens, None),
        "--split": (survey.split, "file"),
    }
    flags = [word for flag, (value, default) in given.items() if value != default for word in (flag, value)]
    sources = (
        {"text": inputs}
        if inputs
        else {name: [str(path)] for name, path in write_python_text(folder / "text").items()}
    )

    # A second run skips what is done, and resumes the training.
    if not tokenizer.exists():
        files = [file for files in sources.values() for file in files]
        command = ["tokenizer", "train", *files, *flags, "--out", tokenizer, "--vocab-size"]
        try:
            run(*command, quickstart.VOCAB_SIZE)
        except VocabularyTooLarge as error:
            console.say(str(error))
            run(*command, error.most)
    for name, files in sources.items():
        path = folder / "corpora" / name
        if not (path / MANIFEST).exists() or (path / UNFINISHED).exists():
            run("data", "prepare", *files, *flags, "--tokenizer", tokenizer, "--out", path)
    if not recipe.exists():
        quickstart.write_recipe(recipe, survey)
    overrides = [f"train.steps={steps}"] if steps else []
    run("data", "mixture", recipe, *overrides)
    run("train", recipe, *overrides, "--out", folder / "run")
    for name, (loss, entropy) in quickstart.results(folder / "run").items():
        console.say(f"{name}: validation loss {loss:.2f}, against a unigram entropy of {entropy:.2f}")
    run("generate", folder / "run", "--prompt", survey.prompt, "--temperature", 0.7)
