"""`llm data show`.

`llm data`.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm.cli import console, options
from llm.cli.prepare import curate, prepare
from llm.cli.process import take_part
from llm.errors import UserError

if TYPE_CHECKING:
    from llm.tokenizer import Tokenizer
    from llm.training.inputs import Inputs
    from llm.types import Batch, Tokens


_SENTENCES = {"next": ("follows", "is from elsewhere"), "order": ("is in order", "is swapped")}

CorpusName = Annotated[str, typer.Argument(metavar="CORPUS")]

app = typer.Typer(no_args_is_help=True, help="Make corpora, and look at what a run is fed.")


def show(
    recipe: options.RecipeName,
    overrides: options.Overrides = None,
    step: Annotated[int, typer.Option(min=1, max=1 << 40, help="The first step to show.")] = 1,
    count: Annotated[int, typer.Option(min=1, help="How many steps.")] = 1,
    as_json: options.Json = False,
) -> None:
    """Print what the model is fed at any step, masks and targets included, without replaying the run."""
    from llm.replay import inputs_by_step

    steps = inputs_by_step(recipe, overrides or (), range(step, step + count))
    rows = ((inputs, *row) for step, inputs in steps for row in _rows(inputs, step))
    if as_json:
        console.print_json({"rows": [row | _arrays(batch or {}) for _, row, batch in rows]})
        return
    text = None
    for inputs, row, batch in rows:
        text = text or _Text(inputs.tokenizer)
        print(f"step {row['step']}, {row['corpus']}, row {row['row']}")
        for label, line in _lines(inputs, text, batch) if batch else [("text", text(row["ids"]))]:
            print(f"  {label + ':':<9} {line}")
        print()


def _rows(inputs: "Inputs", step: int) -> Iterator[tuple[dict[str, Any], "Batch | None"]]:
    from llm.data.rows import PADDING, unmarked

    stream, positions = inputs.dataset, inputs.data_schedule.batches.rows(step)
    stream.prefetch(positions)
    for position in positions:
        rows = stream.rows([position])
        ids = unmarked(rows.ids[rows.ids != PADDING], inputs.tokenizer.eos)
        row = {"step": step, **stream.place(position)._asdict(), "ids": ids.tolist()}
        yield row, None if inputs.recipe.objective.kind == "custom" else inputs.collator.batch(rows)


def _arrays(value: Any) -> Any:
    """A batch of one row, or a part of one, as JSON."""
    if hasattr(value, "shape"):
        return value[0].tolist()
    parts = value._asdict() if hasattr(value, "_asdict") else value
    return {name: _arrays(part) for name, part in parts.items() if part is not None}


class _Text:
    """Ids as quoted text, with special tokens bare between the quotes."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._decode, self._anchor = tokenizer.decode, tokenizer.encode("a").tolist()
        self._names = {i: name for name, i in tokenizer.special_tokens.items()}

    def __call__(self, ids: Iterable[int]) -> str:
        parts = []
        for special, run in itertools.groupby(ids, key=self._names.__contains__):
            if special:
                parts += [self._names[i] for i in run]
            else:  # after another token, so that a leading space shows
                text = self._decode([*self._anchor, *run])[len(self._decode(self._anchor)) :]
                parts.append(json.dumps(text, ensure_ascii=False))
        return " ".join(parts)

    def examples(self, tokens: "Tokens", ids: Any = None, wanted: Any = None) -> str:
        """With a bar between tokens that cannot see each other."""
        ids = (tokens.ids if ids is None else ids)[0].tolist()
        segments = [1] * len(ids) if tokens.segments is None else tokens.segments[0].tolist()
        shown = [n for n, segment in enumerate(segments) if segment and (wanted is None or wanted[0, n])]
        line = " | ".join(
            self(ids[n] for n in run) for _, run in itertools.groupby(shown, segments.__getitem__)
        )
        return line + (f" (and {segments.count(0)} of padding)" if 0 in segments and wanted is None else "")


def _lines(inputs: "Inputs", text: _Text, batch: "Batch") -> Iterator[tuple[str, str]]:
    tokens, objective, languages = batch.tokens, inputs.recipe.objective, inputs.recipe.data.languages or ()
    weights = next(x for x in batch.weights.values() if x.shape == batch.targets.shape)
    if batch.source:
        yield "encoder", text.examples(batch.source)
    yield "decoder" if batch.source else "input", text.examples(tokens)
    if batch.places is None:
        yield "targets", text.examples(tokens, batch.targets, weights)
    else:
        targets = dict(
            zip(batch.places[weights > 0].tolist(), batch.targets[weights > 0].tolist(), strict=True)
        )
        if tokens.ranks is None:
            runs = [
                [place for _, place in run]
                for _, run in itertools.groupby(enumerate(targets), lambda x: x[1] - x[0])
            ]
        else:  # in the order of prediction
            part, ranks = inputs.recipe.data.seq_len // objective.parts, tokens.ranks[0]
            runs = [[place] for place in sorted(targets, key=lambda place: (place // part, ranks[place]))]
        yield "targets", ", ".join(f"{run[0]}:{text(targets[place] for place in run)}" for run in runs)
    if objective.sentence_task and batch.extras:
        yield "sentence", f"the second {_SENTENCES[objective.sentence_task][batch.extras['sentence'][0]]}"
    if objective.language_types:
        sides = [
            (side.types, side.segments) for side in (batch.source, tokens) if side and side.types is not None
        ]
        used = [
            n for types, segments in sides for n in (types if segments is None else types[segments > 0]).flat
        ]
        yield "language", ", ".join(dict.fromkeys(languages[n] for n in used))


@app.callback()
def _data(context: typer.Context) -> None:
    take_part(on_all_hosts=context.invoked_subcommand == "prepare")


app.command()(prepare)
app.command()(curate)


@app.command()
def cat(corpus: CorpusName) -> None:
    """Print a corpus's documents or pairs as JSON Lines, in input order, verifying its checksums."""
    from llm.data.corpus import Corpus
    from llm.prepare.special_tokens import spell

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
    from llm.data.corpus import Corpus
    from llm.prepare import inspection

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
    from llm.data.corpus import Corpus
    from llm.prepare import inspection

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
    from llm.replay import whole_mixture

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
