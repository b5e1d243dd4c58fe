"""A run's inputs: the tokenizer, the corpora and the collator, checked against each other. No JAX."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from llm import storage
from llm.config.data import DataConfig
from llm.config.model import NO_STACK
from llm.config.objective import KINDS
from llm.config.recipe import Recipe, with_vocabulary
from llm.data.corpus import Corpus, open_all
from llm.data.corpus_format import MANIFEST
from llm.data.dataset import Dataset, corpus_sizes, open_corpora, samples_per_epoch
from llm.data.noise import Vocabulary
from llm.data.packing import pair_packing
from llm.data.rows import SampleShape
from llm.data.schedule import DataSchedule, DataState
from llm.errors import UserError, first_few
from llm.objectives.collators import COLLATORS
from llm.objectives.collators.base import Collator
from llm.tokenizer import Tokenizer, load_tokenizer
from llm.tokenizer.template import TokenTemplate
from llm.training.layout.limits import check_sizes
from llm.training.record import Inherited

log = logging.getLogger(__name__)


_FAMILY_NAMES = {
    "decoder": "a decoder-only",
    "encoder": "an encoder-only",
    "encoder-decoder": "an encoder-decoder",
    NO_STACK: "an embeddings-only",
}

MAX_EPOCHS = 4  # Muennighoff et al. 2023: beyond this, repeated text is worth much less than new text


@dataclasses.dataclass(frozen=True)
class RunInputs:
    """What a run records of its inputs, and compares when it resumes."""

    recipe: Recipe
    """With the tokenizer's vocabulary size, and the languages numbered."""
    tokenizer: Tokenizer
    data_schedule: DataSchedule
    digests: dict[str, str]
    """A hash of each corpus's contents."""
    sizes: dict[str, int]
    """Each corpus's training tokens."""
    inherited: Inherited | None


@dataclasses.dataclass(frozen=True)
class Inputs(RunInputs):
    """The inputs of pretraining."""

    dataset: Dataset
    collator: Collator


def open_inputs(
    recipe: Recipe,
    data_state: DataState | None = None,
    inherit: Callable[[Tokenizer], Inherited | None] = lambda tokenizer: None,
) -> Inputs:
    """`inherit` tells what the run keeps of a pretrained model, given the corpora's tokenizer."""
    check_pretrains(recipe)
    data_state = data_state or DataState()
    corpora = open_corpora(recipe.data)
    tokenizer = matching_tokenizer(recipe, corpora)
    inherited = inherit(tokenizer)
    template = inherited.template if inherited else None
    collator = make_collator(recipe, corpora, tokenizer, template)
    if data_state.languages and collator.data.languages and not recipe.data.languages:
        # A language keeps its number when corpora come and go.
        data = recipe.data.replace(
            languages=tuple(dict.fromkeys(data_state.languages + collator.data.languages))
        )
        collator = make_collator(recipe.replace(data=data), corpora, tokenizer, template)
    recipe = with_vocabulary(recipe, (inherited or tokenizer).vocab_size).replace(data=collator.data)
    digests, sizes = {name: corpus.digest for name, corpus in corpora.items()}, corpus_sizes(corpora)
    schedule = data_state.schedule_for(recipe, sizes)
    dataset = Dataset(recipe.data, corpora, recipe.train.seed, collator.shape, schedule.mixture)
    return Inputs(recipe, tokenizer, schedule, digests, sizes, inherited, dataset, collator)


def matching_tokenizer(recipe: Recipe, corpora: Mapping[str, Corpus]) -> Tokenizer:
    """The recipe's tokenizer, or else the first corpus's. Every corpus must have been made by it."""
    if recipe.tokenizer:
        tokenizer, source = load_tokenizer(recipe.tokenizer), recipe.tokenizer
    else:
        name, corpus = next(iter(corpora.items()))
        tokenizer, source = corpus.tokenizer(), f"that of the corpus '{name}'"
    for name, corpus in corpora.items():
        if corpus.manifest.fingerprint != tokenizer.fingerprint:
            raise UserError(
                f"The corpus '{name}' ({corpus.path}) was made by another tokenizer than {source}: "
                f"its fingerprint is {corpus.manifest.fingerprint} with {corpus.manifest.vocab_size} ids, "
                f"against {tokenizer.fingerprint} with {tokenizer.vocab_size}. "
                "Prepare it again with this tokenizer, or set `tokenizer` to the one stored in the corpus."
            )
    return tokenizer


def with_known_vocabulary(recipe: Recipe) -> Recipe:
    """The recipe with the vocabulary size of its tokenizer or corpora, if it has any."""
    paths = (corpus.path for corpus in recipe.data.corpora.values() if corpus.path)
    if recipe.tokenizer:
        return with_vocabulary(recipe, load_tokenizer(recipe.tokenizer).vocab_size)
    for path in paths:
        if MANIFEST in storage.sizes(storage.resolve(path)):
            return with_vocabulary(recipe, Corpus(path).manifest.vocab_size)
    return recipe


def check_pretrains(recipe: Recipe) -> None:
    if recipe.finetune:
        raise UserError("This command is for pretraining, and the recipe fine-tunes.")


def make_collator(
    recipe: Recipe,
    corpora: Mapping[str, Corpus],
    tokenizer: Tokenizer | None = None,
    inherited: TokenTemplate | None = None,
) -> Collator:
    """Refuses an objective that does not fit. Without a tokenizer, it is good only for shapes and counts."""
    objective, family = recipe.objective, recipe.model.family
    check_pretrains(recipe)
    check_sizes(recipe)
    if objective.family not in (family, None):
        advice = " Or give it a model.encoder or a model.decoder." if family == NO_STACK else ""
        raise UserError(
            f"objective.kind={objective.kind} does not fit the model: it trains "
            f"{_FAMILY_NAMES[str(objective.family)]} model, and this is {_FAMILY_NAMES[family]} one. "
            f"For that, use {' or '.join(KINDS[family])}.{advice}"
        )
    paired = {name for name, corpus in corpora.items() if corpus.paired}
    data = _with_languages(recipe.data, paired) if objective.marks_languages else recipe.data
    vocabulary = Vocabulary(tokenizer or load_tokenizer("bytes"), inherited)
    collator = COLLATORS[objective.kind](objective, data, vocabulary, bool(paired), corpora, inherited)
    # The lengths are sound only once the collator's own needs are met.
    needs = list(collator.unmet_needs(recipe.model)) or list(_unmet_needs(recipe, collator))
    if needs:
        raise UserError(
            f"objective.kind={objective.kind} does not fit the recipe: it needs {'; and '.join(needs)}."
        )
    for name, corpus in corpora.items():
        if corpus.paired and not collator.shape.pairs:
            task = " with a sentence_task" if objective.sentence_task else ""
            raise UserError(
                f"The corpus '{name}' holds pairs, which objective.kind={objective.kind}{task} "
                "does not take. Prepare its text without --target or --target-field."
            )
        if not corpus.paired and not collator.shape.stride:
            raise UserError(
                f"objective.kind={objective.kind} trains on pairs, but the corpus '{name}' is plain text. "
                "Prepare it with `llm data prepare SOURCE --target TARGET`, or with --target-field."
            )
    collator.check_tokens()
    return collator


def _unmet_needs(recipe: Recipe, collator: Collator) -> Iterator[str]:
    model, objective, languages = recipe.model, recipe.objective, collator.data.languages or ()
    if recipe.train.dropout and not model.stacks:
        yield "train.dropout=0, as the model has no stack"
    if recipe.data.target_len and len(model.stacks) < 2:
        yield "no data.target_len, which is for an encoder-decoder"
    if (
        model.tie_embeddings
        and model.output_width != model.table_width
        and objective.kind != "replaced_token"
    ):
        yield "model.output_transform=true or model.tie_embeddings=false, for its embedding_width"
    if collator.lengths[-1] > recipe.data.longest and model.last.positions == "learned":
        yield f"data.target_len={collator.lengths[-1]}, so that its targets have positions"
    for name, stack in model.stacks.items():
        if objective.language_types and stack.token_types < max(1, len(languages)):
            yield f"a model.{name}.token_types of at least {max(1, len(languages))}, one for each language"


def _with_languages(data: DataConfig, paired: set[str]) -> DataConfig:
    """With every language named and numbered, so that a run records them."""
    corpora, named, listed = {}, [], set(data.languages or ())
    for name, entry in data.corpora.items():
        target = entry.target_language or (f"{name}.target" if name in paired else None)
        corpora[name] = entry.replace(language=entry.language or name, target_language=target)
        for language in filter(None, (corpora[name].language, target)):
            if data.languages is not None and language not in listed:
                raise UserError(
                    f"The language '{language}' of the corpus '{name}' is not among data.languages "
                    f"({', '.join(data.languages)}). Add it at the end, or set data.corpora.{name}.language."
                )
            named.append(language)
    return data.replace(corpora=corpora, languages=data.languages or tuple(dict.fromkeys(named)) or None)


class Share(NamedTuple):
    """A corpus's share of a run, as in GPT-3's Table 2.2."""

    weight: float
    tokens: int
    """In the corpus, without its validation part."""
    run_tokens: int
    epochs: float


def describe_mixture(recipe: Recipe, data_state: DataState | None = None) -> dict[str, Share]:
    """The table for a recipe whose corpora need not all have paths yet."""
    check_pretrains(recipe)
    if not recipe.data.corpora:
        open_corpora(recipe.data)  # raises, with advice
    corpora = open_all({name: entry.path for name, entry in recipe.data.corpora.items() if entry.path})
    tokenizer = matching_tokenizer(recipe, corpora) if corpora else None
    return mixture_table(
        recipe, corpora, make_collator(recipe, corpora, tokenizer).shape, data_state or DataState()
    )


def mixture_table(
    recipe: Recipe, corpora: Mapping[str, Corpus], shape: SampleShape, data_state: DataState
) -> dict[str, Share]:
    """`shares_of`, with warnings of many epochs and of truncated pairs."""
    table = shares_of(recipe, corpora, shape, data_state)
    cuts, repeats = [], []
    for name in table:
        paired = name in corpora and corpora[name].paired
        if paired and shape.pairs and (cut := pair_packing(corpora[name], shape.pairs).truncated):
            source, target = shape.pairs.max_lengths
            cuts.append(
                f"{cut:,} pair(s) of '{name}' have a side longer than its room in a sequence "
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


def shares_of(
    recipe: Recipe, corpora: Mapping[str, Corpus], shape: SampleShape, data_state: DataState
) -> dict[str, Share]:
    """A corpus that is not in `corpora` counts at its published size."""
    tokens = {}
    for name, entry in recipe.data.corpora.items():
        size = corpora[name].train_tokens if name in corpora else entry.tokens
        if size is None:
            raise UserError(f"The corpus '{name}' has no path. Set data.corpora.{name}.path=FOLDER.")
        tokens[name] = size
    batches, mixture, _, known = data_state.schedule_for(recipe, tokens)
    rows = batches.positions(batches.steps).stop
    table, shares, epoch_samples = {}, mixture.shares(rows), samples_per_epoch(corpora, shape)
    for name in dict.fromkeys([*tokens, *(name for name in known if name in shares)]):
        share = shares.get(name, 0)
        tokens_per_sample: float = shape.stride or shape.width
        if name in corpora and corpora[name].paired and shape.pairs:
            tokens_per_sample = known[name] / epoch_samples[name]
        drawn = share * rows * tokens_per_sample
        table[name] = Share(float(share), known[name], round(drawn), float(drawn / known[name]))
    return table
