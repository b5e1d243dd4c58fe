"""`llm data`."""

from typing import Annotated

import typer

from llm.cli import console, options
from llm.cli.curate import curate
from llm.cli.job import take_part
from llm.cli.prepare import prepare
from llm.cli.show import show
from llm.errors import UserError

CorpusName = Annotated[str, typer.Argument(metavar="CORPUS")]

app = typer.Typer(no_args_is_help=True, help="Make corpora, and look at what a run is fed.")


@app.callback()
def _data(context: typer.Context) -> None:
    take_part(on_all_hosts=context.invoked_subcommand == "prepare")


app.command()(prepare)
app.command()(curate)


@app.command()
def cat(corpus: CorpusName) -> None:
    """Print a corpus's documents or pairs as JSON Lines, in input order, verifying its checksums."""
    from llm.data.corpus import Corpus
    from llm.data.special_tokens import spell

    stored = Corpus(corpus)
    tokenizer = stored.tokenizer()
    parsed = stored.manifest.special_tokens == "parse"
    names = {i: name for name, i in tokenizer.special_tokens.items()}

    def text(ids: list[int]) -> str:
        return spell(ids, tokenizer, names) if parsed else tokenizer.decode(ids)

    documents = (document.tolist() for document in stored)
    for ids in documents:
        record = {"text": text(ids), "ids": ids}
        if stored.paired:
            target = next(documents)
            record |= {"target_text": text(target), "target_ids": target}
        console.print_json(record)


@app.command()
def verify(corpus: CorpusName, as_json: options.Json = False) -> None:
    """Check every file of a corpus against its checksum, and name all that are damaged."""
    from llm.data import inspection
    from llm.data.corpus import Corpus

    stored = Corpus(corpus)
    shards = len(stored.manifest.shards)
    with console.progress() as update:
        faults = inspection.faults(stored, lambda done: update(done, f"{done:,} of {shards:,} shards"))
    if as_json:
        console.print_json({"shards": shards, "damaged": faults})
    if faults:
        raise UserError("\n".join(faults))
    if not as_json:
        print(f"{corpus} is intact: {shards:,} shard(s), {stored.tokens:,} tokens.")


@app.command()
def stats(corpus: CorpusName, as_json: options.Json = False) -> None:
    """Print a corpus's documents, tokens, bytes per token and lengths."""
    from llm.data import inspection
    from llm.data.corpus import Corpus

    stored = Corpus(corpus)
    figures = inspection.statistics(stored)
    if as_json:
        return console.print_json(figures)
    lengths = {"Document": figures.pop("lengths")}
    if stored.paired:
        lengths = {"Source": lengths["Document"], "Target": figures.pop("target_lengths")}
    unit = "pairs" if stored.paired else "documents"
    names = {key: key.replace("_", " ").replace("documents", unit).capitalize() for key in figures}
    threshold = figures.pop("validation_threshold")
    cells = {key: f"{round(value, 2):,}" for key, value in figures.items()}
    cells["validation_threshold"] = threshold or "none"
    console.print_table([(names[key], cell) for key, cell in cells.items()])
    rows = [(side, *(f"{value:,.0f}" for value in each.values())) for side, each in lengths.items()]
    print()
    console.print_table([("Tokens in a", *next(iter(lengths.values()))), *rows])


@app.command()
def mixture(
    recipe: options.RecipeName, overrides: options.Overrides = None, as_json: options.Json = False
) -> None:
    """Print each corpus's size, its share of the run, and how often the run repeats it."""
    from llm.experiment.replay import whole_mixture

    table = whole_mixture(recipe, overrides or ())
    if as_json:
        console.print_json({"corpora": {name: share._asdict() for name, share in table.items()}})
        return
    rows = [
        (
            name,
            console.short(s.tokens),
            f"{100 * s.weight:.3g}%",
            console.short(s.run_tokens),
            f"{s.epochs:.2f}",
        )
        for name, s in table.items()
    ]
    console.print_table([("Corpus", "Tokens", "Weight", "In the run", "Epochs"), *rows])


app.command()(show)
