"""A recipe's tokenizer and corpora, opened and checked against each other."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Protocol

from llm.data.corpus import Corpus
from llm.data.stream import Stream, open_corpora, sizes
from llm.errors import UserError
from llm.experiment.course import Course, Past
from llm.experiment.feeding import check_pretrains, make_feed
from llm.experiment.recipe import Recipe, with_vocabulary
from llm.experiment.record import Inherited
from llm.objectives.feeds import Feed
from llm.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


class Opened(Protocol):
    """What a run records of its inputs, and compares when it resumes."""

    @property
    def recipe(self) -> Recipe: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def course(self) -> Course: ...
    @property
    def digests(self) -> dict[str, str]: ...
    @property
    def sizes(self) -> dict[str, int]: ...
    @property
    def inherited(self) -> Inherited | None: ...


@dataclasses.dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    """With the tokenizer's vocabulary size, and the languages numbered."""
    tokenizer: Tokenizer
    stream: Stream
    feed: Feed
    course: Course
    inherited: Inherited | None

    @property
    def digests(self) -> dict[str, str]:
        return {name: corpus.digest for name, corpus in self.stream.corpora.items()}

    @property
    def sizes(self) -> dict[str, int]:
        return sizes(self.stream.corpora)


def open_inputs(
    recipe: Recipe,
    past: Past | None = None,
    inherit: Callable[[Tokenizer], Inherited | None] = lambda tokenizer: None,
) -> Inputs:
    """`inherit` tells what the run keeps of a pretrained model, given the corpora's tokenizer."""
    check_pretrains(recipe)
    past = past or Past()
    corpora = open_corpora(recipe.data)
    tokenizer = matching_tokenizer(recipe, corpora)
    inherited = inherit(tokenizer)
    template = inherited.template if inherited else None
    feed = make_feed(recipe, corpora, tokenizer, template)
    if past.languages and feed.data.languages and not recipe.data.languages:
        # A language keeps its number when corpora come and go.
        data = recipe.data.replace(languages=tuple(dict.fromkeys(past.languages + feed.data.languages)))
        feed = make_feed(recipe.replace(data=data), corpora, tokenizer, template)
    recipe = with_vocabulary(recipe, (inherited or tokenizer).vocab_size).replace(data=feed.data)
    course = past.go_on(recipe, sizes(corpora))
    stream = Stream(recipe.data, corpora, recipe.train.seed, feed.shape, course.mixing)
    return Inputs(recipe, tokenizer, stream, feed, course, inherited)


def matching_tokenizer(recipe: Recipe, corpora: Mapping[str, Corpus]) -> Tokenizer:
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
