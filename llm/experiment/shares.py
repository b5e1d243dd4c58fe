"""How much of each corpus a run takes, and how often it repeats it."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from llm.data import pairs
from llm.data.corpus import Corpus, open_all
from llm.data.rows import RowShape
from llm.data.stream import open_corpora, row_counts
from llm.errors import UserError, first_few
from llm.experiment.course import Past
from llm.experiment.feeding import check_pretrains, make_feed
from llm.experiment.inputs import matching_tokenizer
from llm.experiment.recipe import Recipe

log = logging.getLogger(__name__)

MAX_EPOCHS = 4  # Muennighoff et al. 2023: beyond this, repeated text is worth much less than new text


class Share(NamedTuple):
    """A line of GPT-3's Table 2.2."""

    weight: float
    tokens: int
    """In the corpus, without its validation part."""
    run_tokens: int
    epochs: float


def describe_mixture(recipe: Recipe, past: Past | None = None) -> dict[str, Share]:
    """The table for a recipe whose corpora need not all have paths yet."""
    check_pretrains(recipe)
    if not recipe.data.corpora:
        open_corpora(recipe.data)  # raises, with advice
    corpora = open_all({name: entry.path for name, entry in recipe.data.corpora.items() if entry.path})
    tokenizer = matching_tokenizer(recipe, corpora) if corpora else None
    return mixture_table(recipe, corpora, make_feed(recipe, corpora, tokenizer).shape, past or Past())


def mixture_table(
    recipe: Recipe, corpora: Mapping[str, Corpus], shape: RowShape, past: Past
) -> dict[str, Share]:
    """Warns of heavy repetition, and of pairs that are cut."""
    table = shares_of(recipe, corpora, shape, past)
    cuts, repeats = [], []
    for name in table:
        paired = name in corpora and corpora[name].paired
        if paired and shape.pairs and (cut := pairs.packing(corpora[name], shape.pairs).cut):
            source, target = shape.pairs.room
            cuts.append(
                f"{cut:,} pair(s) of '{name}' have a side longer than its room in a row "
                f"({source} and {target}), and are cut."
            )
    for name, share in sorted(table.items(), key=lambda each: -each[1].epochs):
        if share.epochs > MAX_EPOCHS:
            repeats.append(
                f"The run repeats '{name}' for {share.epochs:.1f} epochs; above {MAX_EPOCHS}, repeats help "
                "little. Lower its weight or add text."
            )
    for warning in first_few(cuts) + first_few(repeats):
        log.warning("%s", warning)
    return table


def shares_of(recipe: Recipe, corpora: Mapping[str, Corpus], shape: RowShape, past: Past) -> dict[str, Share]:
    """A corpus that is not in `corpora` counts at its published size."""
    tokens = {}
    for name, entry in recipe.data.corpora.items():
        if (size := corpora[name].train_tokens if name in corpora else entry.tokens) is None:
            raise UserError(f"The corpus '{name}' has no path. Set data.corpora.{name}.path=FOLDER.")
        tokens[name] = size
    timeline, mixing, _, known = past.go_on(recipe, tokens)
    rows = timeline.rows(timeline.steps).stop
    table, shares, epoch_rows = {}, mixing.shares(rows), row_counts(corpora, shape)
    for name in dict.fromkeys([*tokens, *(name for name in known if name in shares)]):
        share = shares.get(name, 0)
        in_a_row: float = shape.stride or shape.width
        if name in corpora and corpora[name].paired and shape.pairs:
            in_a_row = known[name] / epoch_rows[name]
        drawn = share * rows * in_a_row
        table[name] = Share(float(share), known[name], round(drawn), float(drawn / known[name]))
    return table
