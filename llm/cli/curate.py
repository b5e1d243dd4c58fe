"""`llm data curate`."""

import importlib.util
import json
from typing import Annotated, Any, Literal

import typer

from llm.cli import console, options
from llm.errors import UserError
from llm.extras import install_hint

_EXTRA = ("datatrove", "pycld2", "scipy", "threadpoolctl")


def _corpus(text: str) -> Any:
    return typer.Option(metavar="INPUT[#FIELD]", help=f"{text} Repeatable.")


def curate(
    inputs: options.Inputs,
    out: Annotated[str, typer.Option(metavar="DIR", help="For kept/, removed/ and the report.")],
    recipe: Annotated[Literal["massivetext", "gpt3"], typer.Option(help="Whose rules.")] = "massivetext",
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Such as quality.min_words=20 or repetition=off."),
    ] = None,
    language: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE", help="Those to keep, such as en,de or all. For massivetext: en."),
    ] = None,
    test_set: Annotated[list[str] | None, _corpus("Text to keep out; #a,b names several fields.")] = None,
    good: Annotated[list[str] | None, _corpus("Text that the classifier learns to look for.")] = None,
    against: Annotated[list[str] | None, _corpus("A corpus whose documents count as seen already.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Default: 0.")] = None,
    text_field: options.TextField = None,
    split: options.Split = None,
    encoding: options.Encoding = "utf-8",
    skip_bad: options.SkipBad = False,
    executor: Annotated[Literal["local", "slurm", "ray"], typer.Option(help="Where tasks run.")] = "local",
    tasks: Annotated[
        int | None, typer.Option(min=1, help="Shares of the work. Default: one for each worker.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Tasks at a time. Default: the cores, or on a cluster no limit.")
    ] = None,
    option: Annotated[list[str] | None, options.scheduler_option("sbatch", "time=4:00:00")] = None,
    as_json: options.Json = False,
) -> None:
    """Filter, deduplicate and decontaminate text, after MassiveText or GPT-3. Explicit content stays."""
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise UserError(f"Curation needs {missing[0]}. Run: {install_hint('curate')}")
    from llm.cluster.job import parse_options
    from llm.curation import report, run, settings
    from llm.curation.executors import Executor
    from llm.readers.base import Options

    changes = [f"language.keep={json.dumps(language)}"] if language else []
    changes += [] if seed is None else [f"seed={seed}"]
    chosen = settings.load(recipe, changes + (overrides or []))
    reading = Options(text_field, None, split, encoding)
    sources = run.Sources(inputs, reading, good or (), against or (), test_set or (), skip_bad)
    where = Executor(executor, tasks, workers, parse_options(option or ()))
    with console.progress() as update:
        result = run.curate(sources, chosen, out, where, lambda text: update(0, text))
    if as_json:
        console.print_json(result)
    else:
        console.print_table([("stage", "removed", "left", "share"), *(row for row, _ in report.rows(result))])
    for note in report.notes(result):
        console.say(note)
    warning = "" if result["kept"] else "Warning: "
    console.say(
        f"{warning}Kept {result['kept']:,} of {result['documents']:,} documents in {out.rstrip('/')}/kept. "
        "report.html, beside it, has samples of what each rule removed."
    )
