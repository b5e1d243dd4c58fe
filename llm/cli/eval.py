"""`llm predict`, `llm eval` and `llm harness`."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from llm import storage
from llm.cli import console, options
from llm.cli.options import Files
from llm.config.finetune import TaskName
from llm.distributed import hosts
from llm.errors import UserError, install_hint
from llm.outputs import SUFFIXES, encode_records, finite, json_lines, new_file

if TYPE_CHECKING:
    from llm.evaluation.metrics import Result
    from llm.evaluation.task import FewShotTask
    from llm.finetune.evaluator import Predictor
    from llm.inference.engine import Engine


_TUNED = get_args(TaskName)


def predict(
    model: options.Model,
    data: Annotated[list[str], typer.Option(metavar="FILE", help="The examples. Repeatable.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Such as finetune.beams=4.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A new .jsonl, .csv or .tsv. Default: JSON Lines, printed."),
    ] = None,
    task: Annotated[TaskName | None, typer.Option(help="Default: the model's.")] = None,
    text_field: options.TextFields = None,
    encoding: options.OtherEncoding = None,
    special_tokens: options.SpecialTokens = None,
    step: options.Step = None,
    mesh: options.Mesh = None,
) -> None:
    """Label a file with a fine-tuned model. Each record keeps its fields, and gains a prediction."""
    if out and hosts.is_process_0():
        new_file(out, "--out", SUFFIXES)
    flags = {"text_fields": text_field, "encoding": encoding, "special_tokens": special_tokens}
    predictor = _open_predictor(model, step, task, overrides or (), flags)
    examples = predictor.read(data, labelled=False)
    with _sequence_progress() as progress:
        predictions = predictor.predict_records(examples, options.mesh_config(mesh), progress)
    if not hosts.is_process_0():
        return
    key = "prediction"
    while any(key in fields for fields in examples.fields):
        key = f"new_{key}"
    records = [{**fields, key: ours} for fields, ours in zip(examples.fields, predictions, strict=True)]
    if out:
        path = new_file(out, "--out")
        storage.write(path, encode_records(records, path.suffix, key))
        console.say(f"Wrote {len(records):,} predictions to {out}.")
    else:
        lines = json_lines(records, escape=sys.stdout.encoding.lower() != "utf-8")
        sys.stdout.writelines(map(console.printable, lines) if sys.stdout.isatty() else lines)


def _open_predictor(
    model: str, step: int | None, task: str | None, overrides: Sequence[str], flags: Mapping[str, Any]
) -> "Predictor":
    """`flags` are keys of `finetune`, or None where they were not given."""
    from llm.config.loader import as_overrides
    from llm.finetune.evaluator import Predictor

    return Predictor.open(model, step, task, [*as_overrides(finetune=dict(flags)), *overrides])


@contextlib.contextmanager
def _sequence_progress() -> Iterator[Callable[[int, int], None]]:
    with console.progress() as update:
        yield lambda done, total: update(done, f"{done:,} of {total:,} sequences")


def evaluate(
    model: options.Model,
    task: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help=f"A bundled task such as lambada, or a task file. After fine-tuning: {', '.join(_TUNED)}.",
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
    shots: Annotated[int | None, typer.Option(min=0, help="Few-shot examples in each prompt.")] = None,
    demos: Annotated[
        Files, typer.Option(metavar="FILE", help="Where they are from. Default: --data.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Decides the demonstrations.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score only the first examples.")] = None,
    window: Annotated[
        int | None, typer.Option(min=1, help="Perplexity's sliding window, in tokens. Default: the context.")
    ] = None,
    stride: Annotated[int | None, typer.Option(min=1, help="The window's stride. Default: --window.")] = None,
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
    out = new_file(records, "--records") if records and hosts.is_process_0() else None
    few_shot: dict[str, Any] = {
        "shots": shots,
        "demos": demos,
        "seed": seed,
        "window": window,
        "stride": stride,
    }
    file_keys: dict[str, Any] = {"encoding": encoding, "special_tokens": special_tokens}
    if task in _TUNED:
        _refuse_flags(few_shot | {"language": language, "target-language": target_language}, task)
        if not data:
            raise UserError("Give the labelled examples: --data FILE.")
        flags = {"text_fields": text_field, "label_field": label_field} | file_keys
        predictor = _open_predictor(model, step, task, overrides or (), flags)
        examples = predictor.read(data, labelled=True, targets=target or ()).limited(limit)
        with _sequence_progress() as progress:
            result = predictor.evaluate(examples, options.mesh_config(mesh), progress)
    else:
        from llm.evaluation.task import load_task

        given = few_shot | file_keys | {"data": data, "target": target, "limit": limit}
        loaded = load_task(task, overrides or (), **given)
        if loaded.documents and text_field and len(text_field) == 1:
            overrides = [*(overrides or ()), f"answer={{{text_field.pop()}}}"]
            loaded = load_task(task, overrides, **given)
        unused = {"text-field": text_field or None, "label-field": label_field}
        _refuse_flags(unused, task, " Name fields as in prompt='{question}' answer='{label}'.")

        def load() -> "Engine":
            from llm.inference.loading import load_engine

            return load_engine(model, step, options.mesh_config(mesh), (language, target_language))

        result = _run_few_shot(loaded, load)
    if not hosts.is_process_0():
        return
    _show(task, result, as_json)
    if out:
        storage.write(new_file(str(out), "--records"), encode_records(result.records, ".jsonl"))


def _refuse_flags(flags: dict[str, Any], task: str, advice: str = "") -> None:
    for name, value in flags.items():
        if value is not None:
            raise UserError(f"--{name} has no meaning for --task {task}; leave it out.{advice}")


def _run_few_shot(task: "FewShotTask", load: Callable[[], "Engine"]) -> "Result":
    from llm.evaluation import scoring
    from llm.evaluation.examples import check_special_tokens, read_examples
    from llm.evaluation.scoring import EvalModel

    examples = read_examples(task)  # a mistake in them should not wait for the model
    engine = load()
    check_special_tokens(task, examples, engine.tokenizer)
    with _sequence_progress() as progress:
        model = EvalModel(engine, progress)
        result = scoring.evaluate(model, task, examples)
    for warning in model.warnings():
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


def harness(
    model: options.Model,
    arguments: Annotated[list[str], typer.Argument(metavar="-- ARGS", help="Those of `lm-eval run`.")],
    step: options.Step = None,
    mesh: options.Mesh = None,
) -> None:
    """Let lm-evaluation-harness score a model: llm harness MODEL -- --tasks NAME."""
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError(f"This needs lm-evaluation-harness. Run: {install_hint('harness')}")
    from llm.evaluation.harness import run_harness
    from llm.evaluation.scoring import EvalModel
    from llm.inference.loading import load_engine

    sizes = options.mesh_config(mesh)
    run_harness(arguments, model, lambda: EvalModel(load_engine(model, step, sizes)))
