"""The `llm` command. Each command parses, calls and prints, and imports what it needs only when it runs."""

from collections.abc import Sequence
from typing import Annotated

import typer

import llm
from llm import hosts
from llm.cli import (
    check,
    console,
    convert,
    data,
    eval,
    finetune,
    generate,
    harness,
    inspect,
    launch,
    options,
    plan,
    predict,
    quickstart,
    recipes,
    report,
    runs,
    scaling,
    tokenizer,
    train,
    tune,
)
from llm.cli.exits import exiting_on_failure
from llm.cli.job import start_devices, take_part
from llm.training.interrupt import deferred_signals

_ON_ALL_HOSTS = ("train", "check", "generate", "eval", "finetune", "predict")

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(quickstart.quickstart)
app.command()(recipes.recipes)
app.add_typer(tokenizer.app, name="tokenizer")
app.add_typer(data.app, name="data")
app.command()(plan.plan)
app.command()(check.check)
app.command()(tune.tune)
app.command()(train.train)
app.command()(runs.status)
app.command()(runs.prune)
app.add_typer(launch.app, name="launch")
app.add_typer(scaling.app, name="scaling")
app.command()(report.report)
app.command()(generate.generate)
app.command("eval")(eval.evaluate)
app.command()(harness.harness)
app.command()(finetune.finetune)
app.command()(predict.predict)
app.command()(convert.convert)
app.command()(inspect.inspect)
options.read_numbers(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(llm.__version__)
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Pretrain language models with JAX. New here? Run: llm quickstart --out demo"""
    if context.invoked_subcommand in ("train", "finetune"):
        context.with_resource(deferred_signals())
    if context.invoked_subcommand not in ("launch", "data", "scaling", "tune"):  # they decide for themselves
        take_part(context.invoked_subcommand in _ON_ALL_HOSTS)
    if hosts.count() > 1:
        start_devices()
        console.keep_stdout_for_results()


def main(arguments: Sequence[str] | None = None) -> None:
    """Always raises `SystemExit`."""
    with console.logging_to_stderr(), launch.as_launched(arguments) as given, exiting_on_failure():
        app(given, prog_name="llm")
