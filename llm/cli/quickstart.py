"""`llm quickstart`: the real commands, one after another, from raw text to a sample."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from llm.cli import console, options
from llm.errors import UserError, expand_home, local_path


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
    from llm.data import corpus, python_text
    from llm.experiment import quickstart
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
        else {name: [str(path)] for name, path in python_text.write(folder / "text").items()}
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
        if not (path / corpus.MANIFEST).exists() or (path / corpus.UNFINISHED).exists():
            run("data", "prepare", *files, *flags, "--tokenizer", tokenizer, "--out", path)
    if not recipe.exists():
        quickstart.write_recipe(recipe, survey)
    overrides = [f"train.steps={steps}"] if steps else []
    run("data", "mixture", recipe, *overrides)
    run("train", recipe, *overrides, "--out", folder / "run")
    for name, (loss, entropy) in quickstart.results(folder / "run").items():
        console.say(f"{name}: validation loss {loss:.2f}, against a unigram entropy of {entropy:.2f}")
    run("generate", folder / "run", "--prompt", survey.prompt, "--temperature", 0.7)
