"""The curation config: the stages and their thresholds. A stage that is None is off, and so is a rule."""

from collections.abc import Sequence
from typing import Annotated, Any

import pydantic

from llm.config import loader
from llm.config.schema import Config, Count, CountOrZero, Positive

# Never 0, which datatrove would take for "off".
Share = Annotated[float, pydantic.Field(gt=0, le=1)]


class Language(Config):
    """Language identification, by CLD2."""

    names = ("keep",)

    keep: tuple[str, ...] = pydantic.Field(("en",), min_length=1)

    @pydantic.field_validator("keep", mode="before")
    @classmethod
    def _codes(cls, given: Any) -> Any:
        written = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
        return sorted(set(written.lower().replace(",", " ").split()))


class Quality(Config):
    """Gopher's quality heuristics."""

    min_words: Count = 50
    max_words: Count | None = 100_000
    min_word_length: Positive | None = 3
    max_word_length: Positive | None = 10
    max_symbols: Positive | None = 0.1
    max_bullet_lines: Share | None = 0.9
    max_ellipsis_lines: Share | None = 0.3
    min_alphabetic_words: Share | None = 0.8
    min_stop_words: Annotated[Count, pydantic.Field(le=8)] | None = 2


class Repetition(Config):
    """Gopher's repetition filters: the greatest share of a document that may be repeated in each way."""

    paragraphs: Share | None = 0.3
    paragraph_characters: Share | None = 0.2
    lines: Share | None = 0.3
    line_characters: Share | None = 0.2
    top_2_gram: Share | None = 0.2
    top_3_gram: Share | None = 0.18
    top_4_gram: Share | None = 0.16
    repeated_5_grams: Share | None = 0.15
    repeated_6_grams: Share | None = 0.14
    repeated_7_grams: Share | None = 0.13
    repeated_8_grams: Share | None = 0.12
    repeated_9_grams: Share | None = 0.11
    repeated_10_grams: Share | None = 0.1


class QualityClassifier(Config):
    """GPT-3's quality classifier."""

    pareto_shape: Positive = 9
    sample: Annotated[Count, pydantic.Field(ge=10)] = 20_000


class Matching(Config):
    """How a test set's examples are found in a document."""

    ngram: Count = 13
    min_words: Count = 8
    """An example of fewer words than `ngram`, but at least this many, is matched whole."""

    @property
    def shortest(self) -> int:
        """The fewest words of an example that is found inside a longer document."""
        return min(self.ngram, self.min_words)


class TestOverlap(Matching):
    """MassiveText's test-set filter, which drops a document that holds most of an example."""

    threshold: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.8


class ExactDuplicates(Config):
    """Exact deduplication, which has no settings."""


class NearDuplicates(Config):
    """Fuzzy deduplication with MinHash LSH. The threshold is a Jaccard similarity of n-grams."""

    ngram: Count = 13
    threshold: Annotated[float, pydantic.Field(ge=0.3, le=0.95)] = 0.8


class Decontamination(Matching):
    """GPT-3's decontamination, which cuts each match out of its document."""

    window: CountOrZero = 200
    min_piece: CountOrZero = 200
    max_pieces: CountOrZero = 10
    max_documents: Count | None = 10


class CurationConfig(Config):
    """The stages are in the order in which they see a document."""

    alternatives = (("test_overlap", "decontamination"),)

    seed: CountOrZero = 0
    max_characters: Count = 5_000_000
    language: Language | None = None
    quality: Quality | None = None
    repetition: Repetition | None = None
    classifier: QualityClassifier | None = None
    test_overlap: TestOverlap | None = None
    exact_duplicates: ExactDuplicates | None = None
    near_duplicates: NearDuplicates | None = None
    decontamination: Decontamination | None = None


def load(recipe: str, overrides: Sequence[str] = ()) -> CurationConfig:
    """A bundled curation recipe. In `overrides`, a stage or a rule may be set `on` or `off`."""
    switches = {"off": "null", "false": "null", "on": "{}", "true": "{}"}
    spelled = []
    for override in overrides:
        key, _, value = override.partition("=")
        spelled.append(f"{key}={switches[value.lower()]}" if value.lower() in switches else override)
    return loader.load(CurationConfig, str(loader.BUNDLED / "curation" / f"{recipe}.yaml"), spelled)


_NGRAM_RULES = [name for name in Repetition.model_fields if "gram" in name]
# What each stage can remove a document for.
STAGES: dict[str, tuple[str, ...]] = {
    "input": ("empty", "too_large"),
    "language": ("language",),
    "quality": (
        "too_few_words",
        "too_many_words",
        "short_words",
        "long_words",
        "hash_signs",
        "ellipses",
        "bullet_lines",
        "ellipsis_lines",
        "alphabetic_words",
        "stop_words",
    ),
    "repetition": (
        "repeated_paragraphs",
        "repeated_paragraph_characters",
        "repeated_lines",
        "repeated_line_characters",
        *_NGRAM_RULES,
    ),
    "classifier": ("classifier",),
    "test_overlap": ("test_overlap",),
    "against": ("in_other_corpus",),
    "exact_duplicates": ("exact_duplicate",),
    "near_duplicates": ("near_duplicate",),
    "decontamination": ("contaminated", "too_many_pieces"),
}
