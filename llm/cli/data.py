"""`llm data`: inspecting corpora, mixtures and batches. Making a corpus is in prepare.py."""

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


CorpusName = Annotated[str, typer.Argument(metavar="CORPUS", help="The --out of `llm data prepare`.")]

app = typer.Typer(no_args_is_help=True, help="Prepare and inspect corpora, mixtures and batches.")


@app.callback()
def _data(context: typer.Context) -> None:
    take_part(on_all_hosts=context.invoked_subcommand == "prepare")


app.command(short_help="Tokenize text into a corpus.")(prepare)
app.command(short_help="Filter, deduplicate and decontaminate text.")(curate)


@app.command()
def cat(corpus: CorpusName) -> None:
    """Print a corpus's documents or pairs as JSON Lines. They come in input order, and are verified."""
    from llm.data.corpus import Corpus
    from llm.prepare.special_tokens import decode_with_special_tokens

    stored = Corpus(corpus)
    tokenizer = stored.tokenizer()
    parsed = stored.manifest.special_tokens == "parse"
    names = {i: name for name, i in tokenizer.special_tokens.items()}

    def text(ids: list[int]) -> str:
        return decode_with_special_tokens(ids, tokenizer, names) if parsed else tokenizer.decode(ids)

    documents = (document.tolist() for document in stored)
    for ids in documents:
        record = {"text": text(ids), "ids": ids}
        if stored.paired:
            target = next(documents)
            record |= {"target_text": text(target), "target_ids": target}
        console.print_json(record)


@app.command()
def verify(corpus: CorpusName, as_json: options.Json = False) -> None:
    """Check a corpus against its checksums. It names every damaged file."""
    from llm.data.corpus import Corpus
    from llm.prepare import inspection

    stored = Corpus(corpus)
    shards = len(stored.manifest.shards)
    with console.progress() as update:
        faults = inspection.find_damage(stored, lambda done: update(done, f"{done:,} of {shards:,} shards"))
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
    figures = inspection.corpus_stats(stored)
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
    """Print each corpus's size, weight and epochs in a run's mixture."""
    from llm.replay import mixture_shares

    table = mixture_shares(recipe, overrides or ())
    if as_json:
        console.print_json({"corpora": {name: share._asdict() for name, share in table.items()}})
        return
    rows = [("Corpus", "Tokens", "Weight", "In the run", "Epochs")]
    for name, share in table.items():
        tokens, run_tokens = console.short(share.tokens), console.short(share.run_tokens)
        rows.append((name, tokens, f"{100 * share.weight:.3g}%", run_tokens, f"{share.epochs:.2f}"))
    console.print_table(rows)


@app.command()
def show(
    recipe: options.RecipeName,
    overrides: options.Overrides = None,
    step: Annotated[int, typer.Option(min=1, max=1 << 40, help="The first step to show.")] = 1,
    count: Annotated[int, typer.Option(min=1, help="How many steps.")] = 1,
    as_json: options.Json = False,
) -> None:
    """Print any step's batch, with its masks and targets. It skips the steps before it."""
    from llm.replay import inputs_by_step

    steps = inputs_by_step(recipe, overrides or (), range(step, step + count))
    samples = ((inputs, *sample) for step, inputs in steps for sample in _samples(inputs, step))
    if as_json:
        console.print_json({"rows": [sample | _as_json(batch or {}) for _, sample, batch in samples]})
        return
    formatter = None
    for inputs, sample, batch in samples:
        formatter = formatter or _TokenFormatter(inputs.tokenizer)
        print(f"step {sample['step']}, {sample['corpus']}, row {sample['row']}")
        lines = _batch_lines(inputs, formatter, batch) if batch else [("text", formatter(sample["ids"]))]
        for label, line in lines:
            print(f"  {label + ':':<9} {line}")
        print()


def _samples(inputs: "Inputs", step: int) -> Iterator[tuple[dict[str, Any], "Batch | None"]]:
    """Each sample's origin and ids, and the batch of one that the collator makes of it."""
    from llm.data.rows import PADDING, restore_eos

    dataset = inputs.dataset
    positions = inputs.data_schedule.batches.positions(step)
    dataset.prefetch(positions)
    for position in positions:
        rows = dataset.rows([position])
        ids = restore_eos(rows.ids[rows.ids != PADDING], inputs.tokenizer.eos)
        sample = {"step": step, **dataset.sample_index(position)._asdict(), "ids": ids.tolist()}
        yield sample, None if inputs.recipe.objective.kind == "custom" else inputs.collator.batch(rows)


def _as_json(value: Any) -> Any:
    """A batch of one sample, or a part of one."""
    if hasattr(value, "shape"):
        return value[0].tolist()
    parts = value._asdict() if hasattr(value, "_asdict") else value
    return {name: _as_json(part) for name, part in parts.items() if part is not None}


class _TokenFormatter:
    """Ids as quoted text, with special tokens bare between the quotes."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._decode = tokenizer.decode
        self._anchor = tokenizer.encode("a").tolist()
        self._special_names = {token: name for name, token in tokenizer.special_tokens.items()}

    def __call__(self, ids: Iterable[int]) -> str:
        parts = []
        for is_special, span in itertools.groupby(ids, key=self._special_names.__contains__):
            if is_special:
                parts += [self._special_names[token] for token in span]
            else:  # after another token, so that a leading space shows
                text = self._decode([*self._anchor, *span])[len(self._decode(self._anchor)) :]
                parts.append(json.dumps(text, ensure_ascii=False))
        return " ".join(parts)

    def packed(self, tokens: "Tokens", ids: Any = None, mask: Any = None) -> str:
        """A packed sequence, with a bar between segments. Other `ids` may be shown, where `mask` is set."""
        ids = (tokens.ids if ids is None else ids)[0].tolist()
        segments = [1] * len(ids) if tokens.segments is None else tokens.segments[0].tolist()
        shown = [n for n, segment in enumerate(segments) if segment and (mask is None or mask[0, n])]
        spans = itertools.groupby(shown, segments.__getitem__)
        line = " | ".join(self(ids[n] for n in span) for _, span in spans)
        if 0 in segments and mask is None:
            line += f" (and {segments.count(0)} of padding)"
        return line


def _batch_lines(inputs: "Inputs", formatter: _TokenFormatter, batch: "Batch") -> Iterator[tuple[str, str]]:
    """Pairs of a label and a line."""
    objective = inputs.recipe.objective
    if batch.source:
        yield "encoder", formatter.packed(batch.source)
    yield "decoder" if batch.source else "input", formatter.packed(batch.tokens)

    weights = next(x for x in batch.weights.values() if x.shape == batch.targets.shape)
    if batch.places is None:
        yield "targets", formatter.packed(batch.tokens, batch.targets, weights)
    else:
        scored = weights > 0
        targets = dict(zip(batch.places[scored].tolist(), batch.targets[scored].tolist(), strict=True))
        if batch.tokens.ranks is None:  # consecutive positions together
            consecutive = itertools.groupby(enumerate(targets), lambda pair: pair[1] - pair[0])
            spans = [[position for _, position in span] for _, span in consecutive]
        else:  # in the order of prediction
            part_length = inputs.recipe.data.seq_len // objective.parts
            ranks = batch.tokens.ranks[0]
            spans = [[position] for position in sorted(targets, key=lambda n: (n // part_length, ranks[n]))]
        yield "targets", ", ".join(f"{span[0]}:{formatter(targets[n] for n in span)}" for span in spans)

    if objective.sentence_task and batch.extras:
        classes = {"next": ("follows", "is from elsewhere"), "order": ("is in order", "is swapped")}
        yield "sentence", f"the second {classes[objective.sentence_task][batch.extras['sentence'][0]]}"
    if objective.language_types:
        languages = inputs.recipe.data.languages or ()
        used = []
        for side in (batch.source, batch.tokens):
            if side and side.types is not None:
                types = side.types if side.segments is None else side.types[side.segments > 0]
                used += [languages[n] for n in types.flat]
        yield "language", ", ".join(dict.fromkeys(used))
