"""Texts as ids that fit a model's context, with a count of all that had to give way."""

import bisect
import collections
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from llm.errors import UserError
from llm.inference.sampling import Sampling, Score
from llm.model.config import ModelConfig
from llm.tokenizer import prompts

if TYPE_CHECKING:
    from llm.inference.engine import Engine

Pair = tuple[list[int], list[int]]
Progress = Callable[[int, int], None]
"""Takes the pieces that are done, and how many there are."""

DEFAULT_MAX_TOKENS = 128
_LOSSES = {
    "demos": "{:,} demonstration(s) did not fit the context of {} tokens, and were left out",
    "prompts": "{:,} prompt(s) did not fit the context of {} tokens, and lost their beginning",
    "answers": "{:,} answer(s) did not fit the context of {} tokens, and were scored in windows",
    "outputs": "{:,} output(s) reached max_tokens before they ended",
}


def check_writes(config: ModelConfig) -> None:
    if not config.decoder:
        raise UserError(
            "An encoder-only model cannot continue a prompt, so it cannot take such a task. Give it a head "
            "with `llm finetune`, and score that with `llm eval --task classify` or the like."
        )


def longest_output(context: int, has_source: bool, asked: int | None) -> int:
    if asked is None:
        return max(1, min(DEFAULT_MAX_TOKENS, context - 1 if has_source else context // 2))
    if asked >= context:
        raise UserError(f"max_tokens ({asked}) must be below the model's context of {context}; lower it.")
    return asked


def check_window(longest: int, window: int | None, stride: int | None) -> None:
    for name, size in (("window", window), ("stride", stride)):
        if size and size > longest:
            raise UserError(
                f"The {name} ({size}) is over the {longest} tokens that the model can score at once."
            )


class Fitter:
    def __init__(self, engine: "Engine", progress: Progress = lambda done, total: None) -> None:
        check_writes(engine.config)
        self.engine, self._progress = engine, progress
        self.has_source = bool(engine.config.encoder)
        template = engine.template
        # The last token of an answer is predicted and never read, which makes room for one before it.
        before = len(template.target_opening) if self.has_source else max(0, len(template.opening) - 1)
        self.longest = engine.context - before
        self.losses: collections.Counter[str] = collections.Counter()

    def warnings(self) -> list[str]:
        return [_LOSSES[name].format(n, self.engine.context) + "." for name, n in self.losses.items() if n]

    def ids(self, text: str) -> list[int]:
        """Of a `prompts.Prompt`, or of plain text."""
        ids = self.engine.encode(text)  # refuses what the model cannot read
        if prompts.token_spans(self.engine.tokenizer, text):
            ids = self.engine.prompt_encoder.checked(prompts.encode(self.engine.tokenizer, text))
        return ids

    def encode(self, prompt: str) -> list[int]:
        """Without the tokens that the engine puts around it, in case it spells them."""
        return prompts.unframed(self.ids(prompt), self.engine.template.opening, self.engine.template.closing)

    def split(self, context: str, continuation: str) -> Pair:
        """As lm-evaluation-harness: encoded as one text, with the space between them in the continuation."""
        bare, joined = prompts.rstrip(context), prompts.join(context, continuation)
        if self.has_source:
            target = self.ids(prompts.cut(joined, len(bare)))
            return self.encode(bare), prompts.unframed(target, self.engine.template.target_opening)
        whole = self.encode(joined)
        # A token that spans the two counts as continuation.
        shared = sum(itertools.takewhile(bool, map(operator.eq, self.encode(bare), whole)))
        return whole[:shared], whole[shared:]

    def fits(self, pair: Pair) -> bool:
        return len(pair[0]) <= self.engine.room(len(pair[1]) - 1)

    def most_demos(self, count: int, fit: Callable[[int], bool]) -> int:
        """How many of `count` can stay. `fit` says whether so many do."""
        if not count or fit(count):
            return count
        kept = bisect.bisect(range(1, count), False, key=lambda n: not fit(n))
        self.losses["demos"] += count - kept
        return kept

    def score(self, pairs: Sequence[Pair]) -> list[Score]:
        groups = []
        for prompt, ids in pairs:
            too_long = len(ids) > self.longest
            self.losses["answers"] += too_long
            self.losses["prompts"] += not too_long and not self.fits((prompt, ids))
            step = max(1, self.longest // 2) if too_long else self.longest
            groups.append(self._windows(prompt, ids, step, step, None))
        return [total(scores) for scores in self._score(groups)]

    def score_documents(
        self, texts: Sequence[str], window: int | None = None, stride: int | None = None
    ) -> list[list[Score]]:
        """Each token once. A text's first window scores all it holds, and a later one its last `stride`."""
        template = self.engine.template
        before = (
            template.target_opening if self.has_source else template.opening or [self.engine.tokenizer.eos]
        )
        documents = (prompts.unframed(self.ids(text), before) for text in texts)
        return self.score_rolling([], documents, window, stride)

    def score_rolling(
        self,
        prompt: list[int],
        documents: Iterable[list[int]],
        window: int | None = None,
        stride: int | None = None,
    ) -> list[list[Score]]:
        check_window(self.longest, window, stride)
        first = window or self.longest
        return self._score([self._windows(prompt, ids, first, stride or first, window) for ids in documents])

    def _windows(
        self, prompt: list[int], ids: list[int], first: int, stride: int, window: int | None
    ) -> list[Pair]:
        whole, pairs = prompt + ids, []
        starts = [len(prompt), *range(len(prompt) + first, len(whole), stride)]
        for start, end in itertools.pairwise([*starts, len(whole)]):
            room = self.engine.room(end - start - 1)
            room = min(room, window + 1 - (end - start)) if window else room
            pairs.append((whole[max(0, start - room) : start], whole[start:end]))
        return pairs

    def _score(self, groups: list[list[Pair]]) -> list[list[Score]]:
        pairs = [pair for group in groups for pair in group]
        scored = iter(self.engine.score(pairs, lambda done: self._progress(done, len(pairs))))
        return [list(itertools.islice(scored, len(group))) for group in groups]

    def generate(self, inputs: Sequence[list[int]], sampling: Sampling) -> list[str]:
        assert sampling.max_tokens
        room = self.engine.room(sampling.max_tokens)
        self.losses["prompts"] += sum(len(prompt) > room for prompt in inputs)
        cut = [prompt[max(0, len(prompt) - room) :] for prompt in inputs]
        completions = self.engine.generate(cut, sampling, lambda done: self._progress(done, len(cut)))
        self.losses["outputs"] += sum(each.finish == "length" for each in completions)
        return [each.text for each in completions]


def from_one_place(pairs: Sequence[Pair]) -> list[Pair]:
    """The choices after one context. If one merges with its last tokens, all are scored from before those."""
    start = min(len(prompt) for prompt, _ in pairs)
    return [(prompt[:start], prompt[start:] + ids) for prompt, ids in pairs]


def total(scores: Sequence[Score]) -> Score:
    logs, tokens, greedy = zip(*((x.log_probability, x.tokens, x.greedy) for x in scores), strict=True)
    return Score(math.fsum(logs), sum(tokens), all(greedy))
