"""`llm convert`."""

from typing import Annotated, Literal

import typer

from llm import values
from llm.cli import console, options
from llm.errors import UserError, local_path


def convert(
    model: options.Model,
    to: Annotated[
        Literal["native", "hf", "safetensors", "word2vec"],
        typer.Option(
            case_sensitive=False,
            help="hf: for transformers. native or safetensors: any model, with its config, in our layout. "
            "word2vec: the embeddings, as text for gensim.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder; for word2vec, a file.")],
    step: options.Step = None,
    average: Annotated[
        str | None, typer.Option(metavar="STEP,STEP", help="Take the mean of these checkpoints.")
    ] = None,
    average_last: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Take the mean of the latest N checkpoints.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="Default: the type that the weights have."),
    ] = None,
    shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The most that one file holds.")] = "5GB",
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare the logits with transformers'. Needs torch.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Convert a model to or from Hugging Face's format, or write a run's weights without the optimizer's."""
    if sum(choice is not None for choice in (step, average, average_last)) > 1:
        raise UserError("Give only one of --step, --average and --average-last.")
    steps, shard_bytes, folder = (
        _steps(average) if step is None else [step],
        _bytes(shard_size),
        local_path(out),
    )
    from llm.experiment import runtime
    from llm.experiment.convert import Options, convert
    from llm.experiment.models import open_model

    runtime.stay_on_cpu()
    stored = open_model(model, steps, average_last or 1)
    with console.progress() as update:

        def show(done: int, total: int) -> None:
            update(done, f"{console.size(done)} of {console.size(total)} written")

        report = convert(stored, folder, Options(to, dtype, shard_bytes, verify), show)
    used = stored.description.steps
    which = (
        f"the mean of the steps {', '.join(map(str, used))} of "
        if used[1:]
        else "".join(f"step {n} of " for n in used)
    )
    console.say(f"Wrote {which}{model} to {out}.")
    if as_json:
        console.print_json({"out": out, "steps": used, "verified": report and report.as_json()})
    elif report:
        print(report)


def _steps(text: str | None) -> list[int]:
    try:
        return [] if text is None else [values.whole(step, "step") for step in text.split(",")]
    except ValueError:
        raise UserError(
            f"--average takes steps with commas between them, as in 800,900,1000, not '{text}'."
        ) from None


def _bytes(text: str) -> int:
    import pydantic

    try:
        return pydantic.TypeAdapter(Annotated[pydantic.ByteSize, pydantic.Field(ge=1000)]).validate_python(
            text
        )
    except pydantic.ValidationError:
        raise UserError(
            f"--shard-size takes a size of 1kB or more, such as 500MB or 2GB, not '{text}'."
        ) from None
