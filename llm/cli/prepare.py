"""`llm data prepare`.

`llm data curate`.

`llm tokenizer`.
"""

import importlib.util
import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from llm import storage
from llm.cli import console, options
from llm.distributed import hosts, watchdog
from llm.distributed.hosts import deferred_signals
from llm.errors import Preempted, UserError, install_hint, local_path
from llm.outputs import check_writable, is_taken

_EXTRA = ("datatrove", "pycld2", "scipy", "threadpoolctl")

tokenizer_app = typer.Typer(no_args_is_help=True, help="Make a tokenizer.")


def prepare(
    inputs: options.Inputs,
    tokenizer: Annotated[
        str, typer.Option(help="A SentencePiece model, a tokenizer.json, a model's folder, hf:NAME or bytes.")
    ],
    out: Annotated[str, typer.Option(metavar="CORPUS", help="The folder to make: local, gs:// or s3://.")],
    text_field: options.SourceField = None,
    target_field: options.TargetField = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Text whose line n is the target of an input's line n. Repeatable."
        ),
    ] = None,
    split: Annotated[
        Literal["file", "paragraph", "line"] | None,
        typer.Option(help="What one document is in a text file. Default: file, or line with --target."),
    ] = None,
    encoding: options.Encoding = "utf-8",
    validation: Annotated[
        float, typer.Option(min=0, max=0.5, help="Share of the tokens to hold out.")
    ] = 0.02,
    special_tokens: options.SpecialTokens = None,
    skip_bad: options.SkipBad = False,
    token_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The ids in a flat .bin file, such as uint16.")
    ] = None,
    trust_tokenizer: Annotated[
        bool,
        typer.Option("--trust-tokenizer", help="Take token files whose ids its own encoding would not give."),
    ] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Cores to use on each host. Default: all.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make a corpus from text, pairs of texts or token files. The same command resumes."""
    from llm import storage
    from llm.prepare import inspection, job
    from llm.readers import tokens
    from llm.readers.base import Options
    from llm.readers.inputs import open_inputs
    from llm.tokenizer import load_tokenizer

    loaded = load_tokenizer(tokenizer)
    files = open_inputs(
        inputs,
        Options(text_field, target_field, split, encoding),
        targets=target or (),
        tokens=lambda sources: tokens.open_files(sources, loaded, token_type, trust_tokenizer),
    )
    whose = " on this host" if hosts.count() > 1 else ""
    with deferred_signals() as signalled, console.progress() as update:

        def progress(count: int) -> None:
            if signalled():
                stop = "Stopped. Finished shards are kept: run the same command to go on."
                if hosts.count() > 1:
                    watchdog.fail(stop, os.EX_TEMPFAIL)
                raise Preempted(stop)
            update(count, f"{console.short(count)} tokens{whose}")

        prepared = job.prepare(
            files,
            loaded,
            storage.resolve(out),
            paired=bool(target) or target_field is not None,
            validation=validation,
            special_tokens=special_tokens,
            skip_bad=skip_bad,
            cores=workers,
            progress=progress,
        )
    if prepared is None:
        return
    corpus, left_out = prepared
    totals, unit = inspection.totals(corpus), "pair" if corpus.paired else "document"
    marked = corpus.manifest.special_token_records
    console.say_left_out(left_out, corpus.paired)
    if doubt := inspection.validation_doubt(corpus, validation):
        console.say(f"Warning: {doubt}")
    if as_json:
        counts = {"empty": left_out.empty, "skipped": left_out.skipped, "special_token_records": marked}
        return console.print_json(totals | counts)
    held_out = f"{totals['validation_documents']:,} {unit}s, {totals['validation_tokens']:,} tokens"
    if totals["evaluated_documents"] < totals["validation_documents"]:
        held_out += f"; of those, {totals['evaluated_documents']:,} distinct {unit}s are evaluated"
    print(f"{out}: {corpus.documents:,} {unit}s, {corpus.tokens:,} tokens; held out: {held_out}.")
    if marked:
        reading = "read as that token" if special_tokens == "parse" else "kept as text"
        print(f"{marked:,} record(s) spell a special token, which is {reading}.")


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
    from llm.curation import config, report
    from llm.curation import curate as curation_curate
    from llm.curation.curate import Sources
    from llm.curation.executors import Executor
    from llm.launchers.job import parse_options
    from llm.readers.base import Options

    changes = [f"language.keep={json.dumps(language)}"] if language else []
    changes += [] if seed is None else [f"seed={seed}"]
    chosen = config.load(recipe, changes + (overrides or []))
    reading = Options(text_field, None, split, encoding)
    sources = Sources(inputs, reading, good or (), against or (), test_set or (), skip_bad)
    where = Executor(executor, tasks, workers, parse_options(option or ()))
    with console.progress() as update:
        result = curation_curate.curate(sources, chosen, out, where, lambda text: update(0, text))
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


@tokenizer_app.command("train")
def train_tokenizer(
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
    from llm.prepare.special_tokens import check_inputs, to_learn_from
    from llm.readers.base import Options
    from llm.readers.inputs import Texts, open_inputs
    from llm.tokenizer import training
    from llm.tokenizer.base import Bytes
    from llm.tokenizer.training import train_words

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
    check_writable(path.parent, "--out")
    if whole_words:
        ours = Bytes()  # all our tokenizers have the same special tokens
        check_inputs(texts.inputs, ours, special_tokens)
        model = train_words(to_learn_from(texts, ours, special_tokens), vocab_size, sample_chars)
    else:  # SentencePiece learns nothing from a special token's spelling, so there is nothing to choose
        model = training.train(texts, vocab_size, algorithm, sample_chars)
    _refuse_existing(path)  # training can take hours
    storage.write(path, model)
    console.say_left_out(texts.tally, target_field is not None)
    console.say(f"Wrote {out}: {vocab_size:,} ids.")


def _refuse_existing(path: Path) -> None:
    if is_taken(path):
        raise UserError(
            f"{path} already exists, and corpora may depend on it. Choose another --out, or remove it."
        )
