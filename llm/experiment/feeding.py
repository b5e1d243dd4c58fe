"""Whether a recipe's objective, model, corpora and tokenizer fit each other. Needs no JAX."""

from collections.abc import Iterator, Mapping

from llm.data.config import DataConfig
from llm.data.corpus import Corpus
from llm.data.vocabulary import Vocabulary
from llm.errors import UserError
from llm.experiment.limits import check_sizes
from llm.experiment.recipe import Recipe
from llm.model.config import NO_STACK
from llm.objectives.config import KINDS
from llm.objectives.feeds import FEEDS, Feed
from llm.tokenizer import Tokenizer, load_tokenizer
from llm.tokenizer.template import TokenTemplate

_A = {
    "decoder": "a decoder-only",
    "encoder": "an encoder-only",
    "encoder-decoder": "an encoder-decoder",
    NO_STACK: "an embeddings-only",
}


def check_pretrains(recipe: Recipe) -> None:
    if recipe.finetune:
        raise UserError("This command is for pretraining, and the recipe fine-tunes.")


def make_feed(
    recipe: Recipe,
    corpora: Mapping[str, Corpus],
    tokenizer: Tokenizer | None = None,
    inherited: TokenTemplate | None = None,
) -> Feed:
    """Raises at any misfit. Without a tokenizer, the feed is good only for shapes and counts."""
    objective, family = recipe.objective, recipe.model.family
    check_pretrains(recipe)
    check_sizes(recipe)
    if objective.family not in (family, None):
        raise UserError(
            f"objective.kind={objective.kind} does not fit the model: it trains {_A[str(objective.family)]} "
            f"model, and this is {_A[family]} one. For that, use {' or '.join(KINDS[family])}."
            + " Or give it a model.encoder or a model.decoder."
            * (family == NO_STACK)
        )
    paired = {name for name, corpus in corpora.items() if corpus.paired}
    data = _with_languages(recipe.data, paired) if objective.marks_languages else recipe.data
    vocabulary = Vocabulary(tokenizer or load_tokenizer("bytes"), inherited)
    feed = FEEDS[objective.kind](objective, data, vocabulary, bool(paired), corpora, inherited)
    # The lengths are sound only once the feed's own needs are met.
    if needs := list(feed.misfits(recipe.model)) or list(_misfits(recipe, feed)):
        raise UserError(
            f"objective.kind={objective.kind} does not fit the recipe: it needs {'; and '.join(needs)}."
        )
    for name, corpus in corpora.items():
        if corpus.paired and not feed.shape.pairs:
            task = " with a sentence_task" if objective.sentence_task else ""
            raise UserError(
                f"The corpus '{name}' holds pairs, which objective.kind={objective.kind}{task} "
                "does not take. Prepare its text without --target or --target-field."
            )
        if not corpus.paired and not feed.shape.stride:
            raise UserError(
                f"objective.kind={objective.kind} trains on pairs, but the corpus '{name}' is plain text. "
                "Prepare it with `llm data prepare SOURCE --target TARGET`, or with --target-field."
            )
    feed.check_tokens()
    return feed


def _misfits(recipe: Recipe, feed: Feed) -> Iterator[str]:
    model, objective, languages = recipe.model, recipe.objective, feed.data.languages or ()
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
    if feed.lengths[-1] > recipe.data.longest and model.last.positions == "learned":
        yield f"data.target_len={feed.lengths[-1]}, so that its targets have positions"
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
