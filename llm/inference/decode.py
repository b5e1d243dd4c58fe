"""The decoding loops: sampling and beam search. The devices score, and every host has all hypotheses."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from llm.inference import steps
from llm.inference.batching import Ids
from llm.inference.sampling import Completion, SamplingParams, Token
from llm.inference.steps import DecodeState, SamplerArgs, TokenLogprobs

DecodeStep = Callable[[DecodeState, np.ndarray], DecodeState]
Detokenize = Callable[[Ids, Ids], str]
"""The text that its second argument adds to its first."""

_PARTIAL = "\ufffd"  # what the first bytes of a character decode to


class ScoredToken(NamedTuple):
    id: int
    log_probability: float
    alternatives: list[tuple[int, float]]

    def with_text(self, text: Callable[[int], str]) -> Token:
        others = tuple(Token(i, text(i), value) for i, value in self.alternatives)
        return Token(self.id, text(self.id), self.log_probability, others)


def scored_token(
    batch: TokenLogprobs, index: int, alternatives: int | None, rank: int | None = None
) -> ScoredToken:
    """The token of sequence `index`: the chosen one, or with `rank`, that one of the likeliest."""
    top = list(zip(batch.top_ids[index].tolist(), batch.top_logprobs[index].tolist(), strict=True))
    token, logprob = (int(batch.ids[index]), float(batch.logprobs[index])) if rank is None else top[rank]
    return ScoredToken(token, logprob, top[: alternatives or 0])


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """A completion while it grows."""

    sampling: SamplingParams
    detokenize: Detokenize
    end_ids: Collection[int]
    prompt: Ids
    """What the decoder read before it."""
    max_tokens: int
    tokens: tuple[ScoredToken, ...] = ()
    finish: Literal["end", "stop", "length"] | None = None

    def extended(self, token: ScoredToken) -> "Hypothesis":
        longer = dataclasses.replace(self, tokens=(*self.tokens, token))
        if token.id in self.end_ids:
            return dataclasses.replace(longer, finish="end")
        if self.sampling.stop and longer._stop_index(longer._text()) is not None:
            return dataclasses.replace(longer, finish="stop")
        if len(longer.tokens) == self.max_tokens:
            return dataclasses.replace(longer, finish="length")
        return longer

    @property
    def ids(self) -> list[int]:
        """Without the id that ended it."""
        ids = [token.id for token in self.tokens]
        return ids[:-1] if self.finish == "end" else ids

    @property
    def log_probability(self) -> float:
        return math.fsum(token.log_probability for token in self.tokens)

    def stable_text(self) -> str:
        """The text that is safe to stream: without what may yet be part of a character or a stop string."""
        text = self._text()
        if self.finish:
            return text[: self._stop_index(text)]
        text = text.rstrip(_PARTIAL)
        begun = (n for stop in self.sampling.stop for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]

    def completion(self) -> Completion:
        assert self.finish
        text, ids = self.stable_text(), self.ids
        while self.finish == "stop" and ids and self.detokenize(self.prompt, ids[:-1]).startswith(text):
            ids.pop()  # it holds only the stop string
        tokens = None if self.sampling.logprobs is None else tuple(self._tokens_with_text(ids))
        return Completion(text, ids, self.finish, self.log_probability, tokens)

    def _text(self) -> str:
        return self.detokenize(self.prompt, self.ids)

    def _stop_index(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.sampling.stop if stop in text), default=None)

    def _tokens_with_text(self, ids: list[int]) -> Iterator[Token]:
        """A character of several tokens is in the text of the last, so that the texts add up to the whole."""
        start = 0  # the token before which a character last ended
        given = 0  # characters since then that earlier tokens hold

        def text(i: int) -> str:
            added = self.detokenize([*self.prompt, *ids[:start]], [*ids[start:n], i])
            return (added if n + 1 == len(ids) else added.rstrip(_PARTIAL))[given:]

        for n in range(len(ids)):
            token = self.tokens[n].with_text(text)
            yield token
            added = self.detokenize([*self.prompt, *ids[:start]], ids[start : n + 1])
            if added.endswith(_PARTIAL) or not added:
                given += len(token.text)
            else:
                start, given = n + 1, 0


def sample(
    decode_step: DecodeStep,
    state: DecodeState,
    hypotheses: Sequence[Hypothesis],
    draws: Sequence[int],
    sampling: SamplingParams,
    on_token: Callable[[Hypothesis], None] | None,
) -> list[Hypothesis]:
    """Samples until every hypothesis has ended. `draws` says which of its prompt's samples each one is.

    The noise depends only on that, the seed and the step, so a result does not depend on its batch.
    """
    hypotheses = list(hypotheses)
    batch_size = len(state.logits_BV)
    penalties = float(sampling.frequency_penalty), float(sampling.presence_penalty)
    args = SamplerArgs(
        temperature=float(sampling.temperature) or None,
        top_p=float(sampling.top_p) if sampling.top_p < 1 else None,
        penalties=penalties if any(penalties) else None,
    )
    keys_B = _keys(jax.random.key(sampling.seed), np.resize(np.array(draws, np.uint32), batch_size))
    generated_BT = np.zeros((batch_size, state.cache.segments.shape[1]), np.int32)
    for step in range(max(hypothesis.max_tokens for hypothesis in hypotheses)):
        if step:
            state = decode_step(state, generated_BT[:, step - 1].copy())
        sampled = steps.sample_tokens(
            state.logits_BV,
            generated_BT,
            np.int32(step),
            keys_B,
            args,
            sampling.top_k,
            sampling.logprobs or 0,
        )
        sampled = jax.device_get(sampled)
        generated_BT[:, step] = sampled.ids
        for index, hypothesis in enumerate(hypotheses):
            if not hypothesis.finish:
                hypotheses[index] = hypothesis.extended(scored_token(sampled, index, sampling.logprobs))
        if on_token:
            on_token(hypotheses[0])
        if all(hypothesis.finish for hypothesis in hypotheses):
            break
    return hypotheses


@jax.jit
def _keys(key: jax.Array, draws_B: jax.Array) -> jax.Array:
    """The first sample has the seed's own key. The others count down, away from the steps."""
    return jax.vmap(lambda n: jnp.where(n == 0, key, jax.random.fold_in(key, ~n)))(draws_B)


def beam_search(
    decode_step: DecodeStep, state: DecodeState, hypotheses: Sequence[Hypothesis], forced_tokens: int
) -> list[list[Hypothesis]]:
    """The finished beams of each hypothesis, best first. `state` has a sequence for each beam.

    `forced_tokens`, such as BART's BOS, count towards the length in the length penalty.
    """
    sampling = hypotheses[0].sampling
    batch_size = len(state.logits_BV)
    searches = [_Beams(each, n * sampling.beams, forced_tokens) for n, each in enumerate(hypotheses)]
    top = max(sampling.beams * (1 + len(hypotheses[0].end_ids)), sampling.logprobs or 0)
    while True:
        candidates = jax.device_get(steps.top_tokens(state.logits_BV, top))
        parents_B = np.arange(batch_size, dtype=np.int32)
        ids_B = np.zeros(batch_size, np.int32)
        for beams in searches:
            if beams.live:
                parents = beams.extend(candidates)
                own = slice(beams.offset, beams.offset + len(parents))
                parents_B[own] = parents
                ids_B[own] = [hypothesis.tokens[-1].id for _, hypothesis in beams.live]
        if not any(beams.live for beams in searches):
            return [[hypothesis for _, hypothesis in beams.finished] for beams in searches]
        state = decode_step(steps.reorder(state, parents_B, same_sources=True), ids_B)


class _Beams:
    """One prompt's beams. They stop once the best live one, if it ended now, would not be among the best."""

    def __init__(self, hypothesis: Hypothesis, offset: int, forced_tokens: int) -> None:
        self.sampling = hypothesis.sampling
        self.offset = offset  # of its first beam in the batch
        self.forced_tokens = forced_tokens
        self.live: list[tuple[np.float32, Hypothesis]] = [(np.float32(0), hypothesis)]  # by log-probability
        self.finished: list[tuple[float, Hypothesis]] = []  # by score

    def _score(self, total: np.float32, hypothesis: Hypothesis) -> float:
        return total / (len(hypothesis.tokens) + self.forced_tokens) ** self.sampling.length_penalty

    def extend(self, candidates: TokenLogprobs) -> list[int]:
        """Returns the index in the batch of each live beam's parent."""
        width, previous = self.sampling.beams, self.live
        logprobs = candidates.top_logprobs[self.offset : self.offset + len(previous)]
        totals = np.array([total for total, _ in previous])[:, None] + logprobs
        self.live = []
        parents = []
        for tried, flat_index in enumerate(np.argsort(-totals, axis=None, kind="stable").tolist(), 1):
            beam, rank = divmod(flat_index, totals.shape[1])
            token = scored_token(candidates, self.offset + beam, self.sampling.logprobs, rank)
            hypothesis = previous[beam][1].extended(token)
            if not hypothesis.finish:
                self.live.append((totals[beam, rank], hypothesis))
                parents.append(self.offset + beam)
            elif tried <= width:
                self.finished.append((self._score(totals[beam, rank], hypothesis), hypothesis))
            is_last_step = len(hypothesis.tokens) == hypothesis.max_tokens
            if len(self.live) == width or (is_last_step and tried == width):
                break
        self.finished = sorted(self.finished, key=lambda pair: -pair[0])[:width]
        if self.live and len(self.finished) == width and self._score(*self.live[0]) <= self.finished[-1][0]:
            self.live = []
        return parents[: len(self.live)]
