"""`llm predict`."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm import hosts, results, storage
from llm.cli import console, options
from llm.finetuning import TaskName

if TYPE_CHECKING:
    from llm.experiment.predict import Predictor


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
    if out and hosts.is_lead():
        results.new_file(out, "--out", results.SUFFIXES)
    flags = {"text_fields": text_field, "encoding": encoding, "special_tokens": special_tokens}
    predictor = open_predictor(model, step, task, overrides or (), flags)
    examples = predictor.read(data, labelled=False)
    with counting() as progress:
        predictions = predictor.predict_rows(examples, options.mesh_config(mesh), progress)
    if not hosts.is_lead():
        return
    key = "prediction"
    while any(key in fields for fields in examples.fields):
        key = f"new_{key}"
    records = [{**fields, key: ours} for fields, ours in zip(examples.fields, predictions, strict=True)]
    if out:
        path = results.new_file(out, "--out")
        storage.write(path, results.encoded(records, path.suffix, key))
        console.say(f"Wrote {len(records):,} predictions to {out}.")
    else:
        lines = results.json_lines(records, escape=sys.stdout.encoding.lower() != "utf-8")
        sys.stdout.writelines(map(console.printable, lines) if sys.stdout.isatty() else lines)


def open_predictor(
    model: str, step: int | None, task: str | None, overrides: Sequence[str], flags: Mapping[str, Any]
) -> "Predictor":
    """`flags` are keys of `finetune`, or None where they were not given."""
    from llm.experiment.predict import Predictor
    from llm.schema import as_overrides

    return Predictor.open(model, step, task, [*as_overrides(finetune=dict(flags)), *overrides])


@contextlib.contextmanager
def counting() -> Iterator[Callable[[int, int], None]]:
    with console.progress() as update:
        yield lambda done, total: update(done, f"{done:,} of {total:,} sequences")
