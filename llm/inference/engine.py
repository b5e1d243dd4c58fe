"""A model on a mesh, which scores and continues ids. It frames them, and sorts them into batches."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from llm.config.model import UNLIMITED
from llm.distributed import sharding
from llm.errors import UserError
from llm.inference import decode, steps
from llm.inference import steps as inference_steps
from llm.inference.batching import Ids, batches, padded, rounded
from llm.inference.decode import Hypothesis, Step
from llm.inference.sampling import DEFAULT_MAX_TOKENS, Completion, Sampling, Score
from llm.inference.steps import DecodeState, decode_step
from llm.inference.tokenizing import Detokenizer, PromptEncoder, sentinels
from llm.model.transformer import Transformer
from llm.tokenizer import Tokenizer
from llm.tokenizer.prompts import unframed
from llm.tokenizer.template import TokenTemplate
from llm.types import Params, Tokens

Progress = Callable[[int], None] | None
_SCORED_TOKENS = {"cpu": 1 << 10}  # in a batch, on each device
_ACCELERATED_TOKENS = 1 << 14
_CACHE_BYTES = 1 << 30  # on each device
_DECODED_ROWS = 64  # on each device
_LOGITS = 1 << 24


class Row(NamedTuple):
    ids: tuple[int, ...]
    """The input of the last stack."""
    source: tuple[int, ...] = ()
    ranks: tuple[int, ...] | None = None


class Question(NamedTuple):
    row: Row
    places: Sequence[int]
    targets: Ids


@dataclasses.dataclass(eq=False)
class Engine:
    model: Transformer
    params: Params
    """The backbone's."""
    tokenizer: Tokenizer
    mesh: jax.sharding.Mesh
    template: TokenTemplate

    def __post_init__(self) -> None:
        self.config = self.model.config
        self.context = self.config.max_positions or UNLIMITED
        self.prompt_encoder = PromptEncoder(self.tokenizer, self.config)
        self.detokenizer = Detokenizer(self.tokenizer, sentinels(self.tokenizer, self.config))
        self._has_source = len(self.config.stacks) == 2

    def encode(self, text: str) -> list[int]:
        return self.prompt_encoder.plain(text)

    def encode_prompt(self, text: str, parse: bool) -> list[int]:
        """Without a BOS or an end that the text spells, since the template adds those."""
        return unframed(self.prompt_encoder.encode(text, parse), self.template.opening, self.template.closing)

    def room(self, continuation: int) -> int:
        """The most ids of a prompt that fit beside so many more."""
        return self.context - len(self.template.around(())) - (0 if self._has_source else continuation)

    def _row(self, prompt: Ids, continuation: Ids = ()) -> Row:
        template, framed = self.template, self.template.around(prompt)
        if template.start is not None:
            if len(framed) > self.context:
                raise UserError(
                    f"The prompt's {len(framed)} tokens do not fit the model's context of {self.context}. "
                    "Shorten the prompt."
                )
            return Row((template.start, *template.target_opening, *continuation), tuple(framed))
        framed = framed or [self.tokenizer.eos]
        ranks = (*[0] * len(framed), *range(1, len(continuation) + 1)) if template.prefix else None
        return Row((*framed, *continuation), (), ranks)

    def _tokens(self, rows: Sequence[Row], count: int, left: bool = False) -> tuple[Tokens, Tokens | None]:
        ids, sources, ranks = zip(*rows, strict=True)
        source_type, own_type = self.template.types or (None, None)
        length = max(map(len, ids))
        length = length if left and self._has_source else rounded(length)
        tokens = padded(ids, count, length, own_type, left)
        if ranks[0] is not None:
            tokens = tokens._replace(ranks=padded(ranks, count, length, left=left).ids)
        if self._has_source:
            return tokens, padded(sources, count, rounded(max(map(len, sources))), source_type)
        # A causal token never sees the padding on its right, so kernels can take their fast path.
        unmasked = self.config.decoder and not left and tokens.ranks is None
        return tokens._replace(segments=None) if unmasked else tokens, None

    def score(self, pairs: Sequence[tuple[Ids, Ids]], progress: Progress = None) -> list[Score]:
        """The likelihood of each continuation after its prompt."""
        questions = []
        for prompt, continuation in pairs:
            row, count = self._row(prompt, continuation[:-1]), len(continuation)
            if len(row.ids) > self.context:
                raise UserError(
                    f"{len(row.ids) - max(0, count - 1)} + {count} tokens do not fit the model's context of "
                    f"{self.context}."
                )
            questions.append(Question(row, range(len(row.ids) - count, len(row.ids)), continuation))
        scores = [Score(0.0, 0, True)] * len(pairs)
        for number, found in self.ask(questions, 1, progress):
            greedy = all(step.id == step.alternatives[0][0] for step in found)
            scores[number] = Score(math.fsum(step.log_probability for step in found), len(found), greedy)
        return scores

    def ask(
        self, questions: Sequence[Question], top: int, progress: Progress = None
    ) -> Iterator[tuple[int, list[Step]]]:
        """Each question's number, and its targets with the `top` likeliest. Equal rows are computed once."""
        asking: dict[Row, list[int]] = {}
        for number, question in enumerate(questions):
            asking.setdefault(question.row, []).append(number)
        rows, done, parts = list(asking), 0, sharding.shard_count("batch", self.mesh)
        budget = _SCORED_TOKENS.get(self.mesh.devices.flat[0].platform, _ACCELERATED_TOKENS) * parts
        lengths = [len(row.ids) + len(row.source) for row in rows]
        for members, count in batches(lengths, budget, budget, parts):
            asked = [(n, number) for n, member in enumerate(members) for number in asking[rows[member]]]
            wanted = [
                (n, place, target)
                for n, number in asked
                for place, target in zip(*questions[number][1:], strict=True)
            ]
            steps = iter(self._read([rows[member] for member in members], count, wanted, top))
            for _, number in asked:
                yield number, list(itertools.islice(steps, len(questions[number].targets)))
            done += len(asked)
            if progress:
                progress(done)

    def _read(self, rows: list[Row], count: int, wanted: list[tuple[int, int, int]], top: int) -> list[Step]:
        assert self.config.vocab_size
        most = _LOGITS * sharding.shard_count("batch", self.mesh) // self.config.vocab_size
        size = max(32, 1 << (min(most // 2, len(wanted)) - 1).bit_length())
        steps: list[Step] = []
        with jax.set_mesh(self.mesh):
            hidden_BTD = inference_steps.hidden(self.model, self.params, *self._tokens(rows, count))
            for first in range(0, len(wanted), size):
                chunk = wanted[first : first + size]
                rows_N, places_N, targets_N = np.resize(np.array(chunk, np.int32), (size, 3)).T
                hidden_ND = inference_steps.gather(hidden_BTD, rows_N, places_N)
                choice = jax.device_get(
                    inference_steps.read(self.model, self.params, hidden_ND, targets_N, top)
                )
                steps += [decode.step_of(choice, n, top) for n in range(len(chunk))]
        return steps

    def generate(
        self,
        prompts: Sequence[Ids],
        sampling: Sampling,
        progress: Progress = None,
        watch: Callable[[Hypothesis], None] | None = None,
    ) -> list[Completion]:
        """`n` completions for each prompt. `watch` sees the first hypothesis of a batch after each token."""
        rows = [self._row(prompt) for prompt in prompts]
        hypotheses = [self._hypothesis(row, sampling) for row in rows]
        # A search stays in one batch. Samples need not.
        width, each = (sampling.beams, 1) if sampling.beams > 1 else (1, sampling.candidates)
        jobs = list(itertools.product(range(len(rows)), range(each)))
        lengths = [len(rows[n].ids) + len(rows[n].source) + hypotheses[n].limit for n, _ in jobs]
        found: list[dict[int, Hypothesis]] = [{} for _ in rows]
        advance = functools.partial(decode_step, self.model, self.params)
        parts, done = sharding.shard_count("batch", self.mesh), 0
        most = _DECODED_ROWS * parts // width
        for members, count in batches(lengths, self._cached_tokens() // width, most, parts):
            owners, numbers = zip(*(jobs[member] for member in members), strict=True)
            own = [hypotheses[n] for n in owners]
            with jax.set_mesh(self.mesh):
                state = self._start([rows[n] for n in owners], count, width, max(d.limit for d in own))
                if width > 1:
                    searches = decode.search(advance, state, own, len(self.template.target_opening))
                    for owner, ended in zip(owners, searches, strict=True):
                        found[owner] = dict(enumerate(ended))
                else:
                    ended = decode.sample(advance, state, own, numbers, sampling, watch)
                    for owner, number, hypothesis in zip(owners, numbers, ended, strict=True):
                        found[owner][number] = hypothesis
            done += len(members)
            if progress:
                progress(done // each)

        def chosen(candidates: dict[int, Hypothesis]) -> list[Hypothesis]:
            listed = [candidates[number] for number in sorted(candidates)]
            if sampling.best_of:
                listed.sort(key=lambda hypothesis: -hypothesis.log_probability / len(hypothesis.steps))
            return listed[: sampling.n]

        return [hypothesis.completion() for candidates in found for hypothesis in chosen(candidates)]

    def _start(self, rows: list[Row], count: int, width: int, limit: int) -> DecodeState:
        """Reads each prompt once, and gives it `width` rows wherever it occurs."""
        distinct = {row: n for n, row in enumerate(dict.fromkeys(rows))}
        read = count if len(distinct) == len(rows) else rounded(len(distinct), 1)
        tokens = self._tokens(list(distinct), read, left=True)
        state = steps.prefill(self.model, self.params, *tokens, rounded(limit, 32))
        if len(distinct) == len(rows) and width == 1:
            return state
        return steps.take(
            state, np.resize(np.array([distinct[row] for row in rows], np.int32), count).repeat(width)
        )

    def _hypothesis(self, row: Row, sampling: Sampling) -> Hypothesis:
        # The last token is never read. A decoder-only model counts it all the same, as other libraries do.
        room = self.context - len(row.ids) + self._has_source
        limit = sampling.max_tokens or max(1, min(DEFAULT_MAX_TOKENS, room))
        if limit > room:
            fix = f"Ask for at most {room}." if room > 0 else "Shorten the prompt."
            asked = (
                f"{limit} tokens"
                if self._has_source
                else f"The prompt's {len(row.ids)} tokens and {limit} more"
            )
            raise UserError(f"{asked} do not fit the model's context of {self.context}. {fix}")
        ends = {self.tokenizer.eos, *self.template.ends}
        detokenize = self.detokenizer.for_stops(sampling.stop).after
        return Hypothesis(sampling, detokenize, ends, () if self._has_source else row.ids, limit)

    def _cached_tokens(self) -> int:
        stack = self.config.last
        _, groups, width = self.config.heads(stack)
        each = 2 * stack.layers * groups * width * jax.numpy.dtype(self.model.execution.dtype).itemsize
        return min(_ACCELERATED_TOKENS, _CACHE_BYTES // max(1, each)) * self.mesh.size
