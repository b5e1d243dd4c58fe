"""`llm data show`."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llm.cli import console, options

if TYPE_CHECKING:
    from llm.experiment.inputs import Inputs
    from llm.tokenizer import Tokenizer
    from llm.types import Batch, Tokens

_SENTENCES = {"next": ("follows", "is from elsewhere"), "order": ("is in order", "is swapped")}


def show(
    recipe: options.RecipeName,
    overrides: options.Overrides = None,
    step: Annotated[int, typer.Option(min=1, max=1 << 40, help="The first step to show.")] = 1,
    count: Annotated[int, typer.Option(min=1, help="How many steps.")] = 1,
    as_json: options.Json = False,
) -> None:
    """Print what the model is fed at any step, masks and targets included, without replaying the run."""
    from llm.experiment.replay import inputs_by_step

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

    stream, positions = inputs.stream, inputs.course.timeline.rows(step)
    stream.announce(positions)
    for position in positions:
        rows = stream.rows([position])
        ids = unmarked(rows.ids[rows.ids != PADDING], inputs.tokenizer.eos)
        row = {"step": step, **stream.place(position)._asdict(), "ids": ids.tolist()}
        yield row, None if inputs.recipe.objective.kind == "custom" else inputs.feed.batch(rows)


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
