"""The `data` section of a recipe."""

import collections
import itertools
from typing import Annotated, Literal, Self

import pydantic

from llm.config.schema import Config, Count, CountOrZero

Weight = Annotated[float, pydantic.Field(ge=0)]
SpecialTokenMode = Literal["text", "parse"] | None
"""`--special-tokens`. Unset is `text`, except that a file written in special tokens is refused."""


class CorpusConfig(Config):
    """One dataset of the mixture."""

    paths = ("path",)
    names = ("language", "target_language")

    path: str | None = None
    """A tokenized dataset: a folder made by `llm data prepare`. Needed to train."""
    weight: Weight = 1.0
    """Mixture weight: the share of the run's tokens, relative to the other corpora. At 0 the corpus is only
    evaluated."""
    schedule: tuple[tuple[Count, Weight], ...] | None = None
    """Later weights, for a curriculum or annealing: with `[[8e9, 20]]`, the weight is 20 once the run has
    trained on 8B tokens."""
    tokens: Count | None = None
    """Published size, which `llm data mixture` uses while there is no path."""
    language: str | None = None
    """Of the text, or of a pair's source, for objectives that mark languages. Unset: the corpus's name."""
    target_language: str | None = None
    """Of a pair's target. Unset: a language of its own, `NAME.target`."""

    @pydantic.model_validator(mode="after")
    def _in_order(self) -> Self:
        if any(later <= earlier for (earlier, _), (later, _) in itertools.pairwise(self.schedule or ())):
            raise ValueError("each entry of the schedule must have more tokens than the one before it")
        return self

    @property
    def weights(self) -> tuple[tuple[int, float], ...]:
        """The whole schedule, as (tokens, weight) from 0 tokens on."""
        return (0, self.weight), *(self.schedule or ())

    @property
    def has_weight(self) -> bool:
        """At any time. If not, the corpus is only evaluated."""
        return any(weight for _, weight in self.weights)

    def weight_after(self, tokens: int) -> float:
        return [weight for start, weight in self.weights if start <= tokens][-1]


class DataConfig(Config):
    """The data mixture, and how it is cut into sequences."""

    names = ("languages",)

    seq_len: Count
    """Sequence length, or context length, in tokens. For an encoder-decoder, the encoder's."""
    target_len: Count | None = None
    """An encoder-decoder's target length. Unset: what the noise needs, or `seq_len` for pairs."""
    corpora: dict[str, CorpusConfig] = pydantic.Field(default_factory=dict)
    """The datasets of the mixture, by name. A file replaces the inherited corpora; an override edits one, or
    removes it with `null`."""
    temperature: Annotated[float, pydantic.Field(ge=0.1)] | None = None
    """Temperature sampling: multiplies each weight by the corpus's tokens to the power of 1 / temperature.
    At 1, equal weights give shares in proportion to size; higher values even them out. Unset: size does not
    count."""
    size_limit: Count | None = None
    """With `temperature`, a corpus counts as at most this many tokens, as with T5's limit K."""
    languages: tuple[str, ...] | None = None
    """The languages, in the order of their ids. Unset: in the order in which the corpora name them."""
    mask_documents: bool = True
    """Document masking: in a packed sequence, attention stays inside each document, and positions restart."""
    workers: CountOrZero | None = None
    """The data loader's worker processes on each host; 0 for a thread of the trainer alone. It changes no
    sample. Unset: workers are added while the devices wait for data, up to one for each core, or 16."""

    @pydantic.field_validator("corpora")
    @classmethod
    def _some_weight(cls, corpora: dict[str, CorpusConfig]) -> dict[str, CorpusConfig]:
        joining = collections.Counter[int]()  # by tokens: corpora that gain a weight, less those that lose it
        for corpus in corpora.values():
            before = 0.0
            for tokens, weight in corpus.weights:
                joining[tokens] += bool(weight) - bool(before)
                before = weight
        weighted = 0
        for tokens in sorted(joining):
            weighted += joining[tokens]
            if not weighted:
                when = f" after {tokens:,} tokens" if tokens else ""
                raise ValueError(f"every weight is 0{when}; give at least one corpus a positive weight")
        return corpora

    @pydantic.model_validator(mode="after")
    def _limit_has_a_temperature(self) -> Self:
        if self.size_limit and not self.temperature:
            raise ValueError("size_limit needs a temperature")
        return self

    @property
    def longest(self) -> int:
        """The longer of the two sequence lengths."""
        return max(self.seq_len, self.target_len or 0)

    @property
    def stage_tokens(self) -> list[int]:
        """The tokens at which weights are set, from 0 on."""
        return sorted({0, *(tokens for corpus in self.corpora.values() for tokens, _ in corpus.weights)})

    def language_ids(self) -> dict[str, tuple[int, int]]:
        """By corpus: of the text or the source, and of the target. Zeros unless the languages are named."""
        ids: dict[str | None, int] = {}
        for number, language in enumerate(self.languages or ()):
            ids.setdefault(language, number)
        return {
            name: (ids.get(entry.language, 0), ids.get(entry.target_language or entry.language, 0))
            for name, entry in self.corpora.items()
        }
