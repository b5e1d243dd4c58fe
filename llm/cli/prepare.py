"""`llm data prepare`."""

import os
from typing import Annotated, Literal

import typer

from llm import hosts
from llm.cli import console, options
from llm.errors import Preempted
from llm.hosts import watchdog
from llm.training.interrupt import deferred_signals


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
    from llm.data import inspection, prepare
    from llm.readers import Options, open_inputs, tokens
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

        prepared = prepare.prepare(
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
