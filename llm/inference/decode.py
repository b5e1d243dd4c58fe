"""A hypothesis: a completion while it grows, with its text so far and whether it has ended. No JAX.

Sampling and beam search, a token at a time. The devices score; every host keeps the same hypotheses.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from llm.inference import steps
from llm.inference.batching import Ids
from llm.inference.sampling import Completion, Sampling, Token
from llm.inference.steps import Choice, DecodeState, SamplingParams

Detokenize = Callable[[Ids, Ids], str]
"""The text of some ids that follow others."""
_PARTIAL = "\ufffd"  # what the first bytes of a character decode to

Advance = Callable[[DecodeState, np.ndarray], DecodeState]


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


def step_of(choice: Choice, row: int, alternatives: int | None, rank: int | None = None) -> Step:
    """The row's chosen token, or the one of that rank."""
    top = list(zip(choice.top_ids[row].tolist(), choice.top_logs[row].tolist(), strict=True))
    token, log = (int(choice.ids[row]), float(choice.logs[row])) if rank is None else top[rank]
    return Step(token, log, top[: alternatives or 0])


def sample(
    advance: Advance,
    state: DecodeState,
    hypotheses: Sequence[Hypothesis],
    numbers: Sequence[int],
    sampling: Sampling,
    watch: Callable[[Hypothesis], None] | None,
) -> list[Hypothesis]:
    """A row's noise depends only on the seed, the step and its number among its prompt's samples."""
    hypotheses, rows = list(hypotheses), len(state.logits_BV)
    penalties = float(sampling.frequency_penalty), float(sampling.presence_penalty)
    knobs = SamplingParams(
        float(sampling.temperature) or None,
        float(sampling.top_p) if sampling.top_p < 1 else None,
        penalties if any(penalties) else None,
    )
    keys_B = _keys(jax.random.key(sampling.seed), np.resize(np.array(numbers, np.uint32), rows))
    drawn_BT = np.zeros((rows, state.cache.segments.shape[1]), np.int32)
    for step in range(max(hypothesis.limit for hypothesis in hypotheses)):
        if step:
            state = advance(state, drawn_BT[:, step - 1].copy())
        choice = jax.device_get(
            steps.choose(
                state.logits_BV,
                drawn_BT,
                np.int32(step),
                keys_B,
                knobs,
                sampling.top_k,
                sampling.logprobs or 0,
            )
        )
        drawn_BT[:, step] = choice.ids
        for row, hypothesis in enumerate(hypotheses):
            if not hypothesis.finish:
                hypotheses[row] = hypothesis.then(step_of(choice, row, sampling.logprobs))
        if watch:
            watch(hypotheses[0])
        if all(hypothesis.finish for hypothesis in hypotheses):
            break
    return hypotheses


@jax.jit
def _keys(key: jax.Array, numbers_B: jax.Array) -> jax.Array:
    """The first sample has the seed's own key. The others count down, away from the steps."""
    return jax.vmap(lambda n: jnp.where(n == 0, key, jax.random.fold_in(key, ~n)))(numbers_B)


class _Beams:
    """One prompt's search. It ends once the best open beam, if it ended now, would not be among the best."""

    def __init__(self, hypothesis: Hypothesis, first_row: int, hidden: int) -> None:
        self.sampling, self.first_row, self.hidden = hypothesis.sampling, first_row, hidden
        self.open: list[tuple[np.float32, Hypothesis]] = [(np.float32(0), hypothesis)]
        self.ended: list[tuple[float, Hypothesis]] = []

    def _ranked(self, total: np.float32, hypothesis: Hypothesis) -> tuple[float, Hypothesis]:
        return total / (len(hypothesis.steps) + self.hidden) ** self.sampling.length_penalty, hypothesis

    def extend(self, choice: Choice) -> list[int]:
        """Returns the row that each open beam goes on from."""
        width, rows = self.sampling.beams, slice(self.first_row, self.first_row + len(self.open))
        totals = np.array([total for total, _ in self.open])[:, None] + choice.top_logs[rows]
        before, self.open, parents = self.open, [], []
        for place, flat in enumerate(np.argsort(-totals, axis=None, kind="stable").tolist()):
            beam, rank = divmod(flat, totals.shape[1])
            hypothesis = before[beam][1].then(
                step_of(choice, rows.start + beam, self.sampling.logprobs, rank)
            )
            if not hypothesis.finish:
                self.open.append((totals[beam, rank], hypothesis))
                parents.append(rows.start + beam)
            elif place < width:
                self.ended.append(self._ranked(totals[beam, rank], hypothesis))
            if len(self.open) == width or (len(hypothesis.steps) == hypothesis.limit and place + 1 == width):
                break
        self.ended = sorted(self.ended, key=lambda pair: -pair[0])[:width]
        if self.open and len(self.ended) == width and self._ranked(*self.open[0])[0] <= self.ended[-1][0]:
            self.open = []
        return parents[: len(self.open)]


def search(
    advance: Advance, state: DecodeState, hypotheses: Sequence[Hypothesis], hidden: int
) -> list[list[Hypothesis]]:
    """Each hypothesis has as many rows as beams. `hidden` tokens of the framing count towards each length."""
    sampling, rows = hypotheses[0].sampling, len(state.logits_BV)
    searches = [_Beams(hypothesis, n * sampling.beams, hidden) for n, hypothesis in enumerate(hypotheses)]
    top = max(sampling.beams * (1 + len(hypotheses[0].ends)), sampling.logprobs or 0)
    reorder = functools.partial(steps.take, same_sources=True)
    while True:
        choice = jax.device_get(steps.likeliest(state.logits_BV, top))
        parents_B, ids_B = np.arange(rows, dtype=np.int32), np.zeros(rows, np.int32)
        for beams in (each for each in searches if each.open):
            parents = beams.extend(choice)
            own = slice(beams.first_row, beams.first_row + len(parents))
            parents_B[own], ids_B[own] = parents, [hypothesis.steps[-1].id for _, hypothesis in beams.open]
        if not any(beams.open for beams in searches):
            return [[hypothesis for _, hypothesis in beams.ended] for beams in searches]
        state = advance(reorder(state, parents_B), ids_B)
