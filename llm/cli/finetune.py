"""`llm finetune`."""

from typing import Annotated

import typer

from llm.cli import options
from llm.cli.train import run
from llm.finetuning import TaskName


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
    from llm.experiment.load import finetuning_recipe, load_recipe
    from llm.schema import as_overrides, is_within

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
