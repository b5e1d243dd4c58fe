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
    paths = ("path",)
    names = ("language", "target_language")

    path: str | None = None
    """A folder made by `llm data prepare`. Needed to train."""
    weight: Weight = 1.0
    """Share of the run's tokens, relative to the other corpora. At 0 the corpus is only evaluated."""
    schedule: tuple[tuple[Count, Weight], ...] | None = None
    """Later weights: with `[[8e9, 20]]`, the weight is 20 once the run has trained on 8B tokens."""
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
        """Each weight, after the tokens from which it holds."""
        return (0, self.weight), *(self.schedule or ())

    @property
    def has_weight(self) -> bool:
        """At any time. If not, the corpus is only evaluated."""
        return any(weight for _, weight in self.weights)

    def weight_after(self, tokens: int) -> float:
        return [weight for start, weight in self.weights if start <= tokens][-1]


class DataConfig(Config):
    names = ("languages",)

    seq_len: Count
    """Tokens in a row, as the model reads it. For an encoder-decoder, on the encoder's side."""
    target_len: Count | None = None
    """Tokens on an encoder-decoder's other side. Unset: what the noise needs, or `seq_len` for pairs."""
    corpora: dict[str, CorpusConfig] = pydantic.Field(default_factory=dict)
    """The mixture, by name. A file replaces the inherited corpora; an override edits one, or removes it
    with `null`."""
    temperature: Annotated[float, pydantic.Field(ge=0.1)] | None = None
    """Multiplies each weight by the corpus's tokens to the power of 1 / temperature. At 1, equal weights
    give shares in proportion to size; higher values even them out. Unset: size does not count."""
    size_limit: Count | None = None
    """With `temperature`, a corpus counts as at most this many tokens."""
    languages: tuple[str, ...] | None = None
    """Numbers the languages. Unset: in the order in which the corpora name them."""
    mask_documents: bool = True
    """Keep attention inside each document, and restart positions with it."""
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
        return max(self.seq_len, self.target_len or 0)

    @property
    def turns(self) -> list[int]:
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
