"""`llm tokenizer`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from llm import results, storage
from llm.cli import console, options
from llm.errors import UserError, local_path

app = typer.Typer(no_args_is_help=True, help="Make a tokenizer.")


@app.command()
def train(
    inputs: options.Inputs,
    vocab_size: Annotated[int, typer.Option(help="Number of ids, bytes and special tokens included.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The model file to write.")],
    algorithm: Annotated[
        Literal["bpe", "unigram", "word"], typer.Option(help="How pieces are learned.")
    ] = "bpe",
    sample_chars: Annotated[int, typer.Option(min=1, help="Train on a sample of this size.")] = 100_000_000,
    text_field: options.SourceField = None,
    target_field: options.TargetField = None,
    split: options.Split = None,
    encoding: options.Encoding = "utf-8",
    special_tokens: options.SpecialTokens = None,
    skip_bad: options.SkipBad = False,
) -> None:
    """Train a SentencePiece model that gives back any text exactly, or a vocabulary of words."""
    from llm.data.special_tokens import check_inputs, to_learn_from
    from llm.readers import Options, Texts, open_inputs
    from llm.tokenizer import training, words
    from llm.tokenizer.base import Bytes

    path = local_path(out)
    _refuse_existing(path)
    if (path.suffix.lower() == ".json") != (whole_words := algorithm == "word"):
        raise UserError(
            "A vocabulary of words is JSON; name it like words.json."
            if whole_words
            else "A SentencePiece model is not JSON; name it like tokenizer.model."
        )
    texts = Texts(open_inputs(inputs, Options(text_field, target_field, split, encoding)), skip_bad)
    storage.make_folder(path.parent)
    results.check_writable(path.parent, "--out")
    if whole_words:
        ours = Bytes()  # all our tokenizers have the same special tokens
        check_inputs(texts.inputs, ours, special_tokens)
        model = words.train(to_learn_from(texts, ours, special_tokens), vocab_size, sample_chars)
    else:  # SentencePiece learns nothing from a special token's spelling, so there is nothing to choose
        model = training.train(texts, vocab_size, algorithm, sample_chars)
    _refuse_existing(path)  # training can take hours
    storage.write(path, model)
    console.say_left_out(texts.tally, target_field is not None)
    console.say(f"Wrote {out}: {vocab_size:,} ids.")


def _refuse_existing(path: Path) -> None:
    if results.is_taken(path):
        raise UserError(
            f"{path} already exists, and corpora may depend on it. Choose another --out, or remove it."
        )
