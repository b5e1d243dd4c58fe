"""A hypothesis: a completion while it grows, with its text so far and whether it has ended. No JAX."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from typing import Literal, NamedTuple

from llm.inference.batches import Ids
from llm.inference.sampling import Completion, Sampling, Token

Detokenize = Callable[[Ids, Ids], str]
"""The text of some ids that follow others."""
_PARTIAL = "\ufffd"  # what the first bytes of a character decode to


class Step(NamedTuple):
    id: int
    log_probability: float
    alternatives: list[tuple[int, float]]

    def token(self, text: Callable[[int], str]) -> Token:
        others = tuple(Token(i, text(i), value) for i, value in self.alternatives)
        return Token(self.id, text(self.id), self.log_probability, others)


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    sampling: Sampling
    detokenize: Detokenize
    ends: Collection[int]
    before: Ids
    """What the decoder has read."""
    limit: int
    steps: tuple[Step, ...] = ()
    finish: Literal["end", "stop", "length"] | None = None

    def then(self, step: Step) -> "Hypothesis":
        longer = dataclasses.replace(self, steps=(*self.steps, step))
        if step.id in self.ends:
            return dataclasses.replace(longer, finish="end")
        if self.sampling.stop and longer._cut(longer._text()) is not None:
            return dataclasses.replace(longer, finish="stop")
        return dataclasses.replace(longer, finish="length") if len(longer.steps) == self.limit else longer

    @property
    def ids(self) -> list[int]:
        return [step.id for step in self.steps[: -1 if self.finish == "end" else None]]

    @property
    def log_probability(self) -> float:
        return math.fsum(step.log_probability for step in self.steps)

    def _text(self) -> str:
        return self.detokenize(self.before, self.ids)

    def _cut(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.sampling.stop if stop in text), default=None)

    def settled(self) -> str:
        """Its text, without what may yet turn out to be part of a character or of a stop string."""
        text = self._text()
        if self.finish:
            return text[: self._cut(text)]
        text = text.rstrip(_PARTIAL)
        begun = (n for stop in self.sampling.stop for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]

    def completion(self) -> Completion:
        assert self.finish
        text, ids = self.settled(), self.ids
        while self.finish == "stop" and ids and self.detokenize(self.before, ids[:-1]).startswith(text):
            ids.pop()  # it holds only the stop string
        tokens = None if self.sampling.logprobs is None else tuple(self._tokens(ids))
        return Completion(text, ids, self.finish, self.log_probability, tokens)

    def _tokens(self, ids: list[int]) -> Iterator[Token]:
        """A character of several tokens is in the text of the last, so that the texts add up to the whole."""
        start, given = 0, 0  # where a character last ended, and how much of the text since is given out

        def text(i: int) -> str:
            added = self.detokenize([*self.before, *ids[:start]], [*ids[start:n], i])
            return (added if n + 1 == len(ids) else added.rstrip(_PARTIAL))[given:]

        for n in range(len(ids)):
            token = self.steps[n].token(text)
            yield token
            added = self.detokenize([*self.before, *ids[:start]], ids[start : n + 1])
            if added.endswith(_PARTIAL) or not added:
                given += len(token.text)
            else:
                start, given = n + 1, 0
