"""`llm eval`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from llm import hosts, storage
from llm.cli import console, options
from llm.cli.options import Files
from llm.cli.predict import counting, open_predictor
from llm.errors import UserError
from llm.finetuning import TaskName
from llm.results import encoded, finite, new_file

if TYPE_CHECKING:
    from llm.evaluation.metrics import Result
    from llm.evaluation.task import Task
    from llm.inference.engine import Engine

_HEADS = get_args(TaskName)


def evaluate(
    model: options.Model,
    task: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help=f"A bundled task such as lambada, or a task file. After fine-tuning: {', '.join(_HEADS)}.",
        ),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Keys of the task, such as normalize=none."),
    ] = None,
    data: Annotated[
        Files, typer.Option(metavar="FILE", help="The examples, or tfds:NAME. Repeatable.")
    ] = None,
    target: Annotated[Files, typer.Option(metavar="FILE", help="The answer to each line of --data.")] = None,
    shots: Annotated[int | None, typer.Option(min=0, help="Demonstrations in each prompt.")] = None,
    demos: Annotated[
        Files, typer.Option(metavar="FILE", help="Where they are from. Default: --data.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Decides the demonstrations.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score only the first examples.")] = None,
    window: Annotated[
        int | None, typer.Option(min=1, help="Tokens that perplexity reads at once. Default: the context.")
    ] = None,
    stride: Annotated[int | None, typer.Option(min=1, help="How far that moves. Default: --window.")] = None,
    text_field: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="For perplexity or a head: the text's field.")
    ] = None,
    label_field: Annotated[str | None, typer.Option(metavar="NAME", help="For a head.")] = None,
    encoding: options.OtherEncoding = None,
    special_tokens: options.SpecialTokens = None,
    records: Annotated[
        str | None, typer.Option(metavar="FILE", help="A new JSON Lines file, with a line for each example.")
    ] = None,
    step: options.Step = None,
    mesh: options.Mesh = None,
    language: options.Language = None,
    target_language: options.TargetLanguage = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on a task, zero- or few-shot, or score its fine-tuned head."""
    out = new_file(records, "--records") if records and hosts.is_lead() else None
    few_shot: dict[str, Any] = {
        "shots": shots,
        "demos": demos,
        "seed": seed,
        "window": window,
        "stride": stride,
    }
    of_files: dict[str, Any] = {"encoding": encoding, "special_tokens": special_tokens}
    if task in _HEADS:
        _refuse(few_shot | {"language": language, "target-language": target_language}, task)
        if not data:
            raise UserError("Give the labelled examples: --data FILE.")
        flags = {"text_fields": text_field, "label_field": label_field} | of_files
        predictor = open_predictor(model, step, task, overrides or (), flags)
        examples = predictor.read(data, True, target or ()).limited(limit)
        with counting() as progress:
            result = predictor.evaluate(examples, options.mesh_config(mesh), progress)
    else:
        from llm.evaluation.task import load_task

        given = few_shot | of_files | {"data": data, "target": target, "limit": limit}
        loaded = load_task(task, overrides or (), **given)
        if loaded.documents and text_field and len(text_field) == 1:
            overrides = [*(overrides or ()), f"answer={{{text_field.pop()}}}"]
            loaded = load_task(task, overrides, **given)
        unused = {"text-field": text_field or None, "label-field": label_field}
        _refuse(unused, task, " Name fields as in prompt='{question}' answer='{label}'.")

        def load() -> "Engine":
            from llm.experiment.serving import load_engine

            return load_engine(model, step, options.mesh_config(mesh), (language, target_language))

        result = _run(loaded, load)
    if not hosts.is_lead():
        return
    _show(task, result, as_json)
    if out:
        storage.write(new_file(str(out), "--records"), encoded(result.records, ".jsonl"))


def _refuse(flags: dict[str, Any], task: str, advice: str = "") -> None:
    for name, value in flags.items():
        if value is not None:
            raise UserError(f"--{name} has no meaning for --task {task}; leave it out.{advice}")


def _run(task: "Task", load: Callable[[], "Engine"]) -> "Result":
    from llm.evaluation import scoring
    from llm.evaluation.context import Fitter
    from llm.evaluation.examples import check_special_tokens, read_examples

    examples = read_examples(task)  # a mistake in them should not wait for the model
    engine = load()
    check_special_tokens(task, examples, engine.tokenizer)
    with counting() as progress:
        fitter = Fitter(engine, progress)
        result = scoring.evaluate(fitter, task, examples)
    for warning in fitter.warnings():
        console.say(f"Warning: {warning}")
    return result


def _show(task: str, result: "Result", as_json: bool) -> None:
    if as_json:
        values = {name: each.value for name, each in result.metrics.items()}
        errors = {name: each.stderr for name, each in result.metrics.items()}
        console.print_json(
            finite({"task": task, "examples": result.examples, "metrics": values, "stderr": errors})
        )
        return

    def shown(number: float) -> str:
        return f"{number:.4f}" if abs(number) < 1e6 else f"{number:.3e}"

    rows = [
        [console.printable(name), shown(value), "" if stderr is None else f"± {shown(stderr)}"]
        for name, (value, stderr) in result.metrics.items()
    ]
    console.print_table([["examples", f"{result.examples:,}", ""], *rows])
