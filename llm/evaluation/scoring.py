"""Texts as ids that fit a model's context, with a count of all that had to give way.

Running a task's examples through a model: one function for each shape of task.
"""

import bisect
import collections
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from llm.config.model import ModelConfig
from llm.errors import UserError
from llm.evaluation import metrics
from llm.evaluation import task as evaluation_task
from llm.evaluation.examples import Example
from llm.evaluation.metrics import Estimate, Result, mean
from llm.evaluation.task import Task
from llm.inference.sampling import Sampling, Score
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

Records = list[dict[str, Any]]


_OVERLAPS = {
    "accuracy": lambda prediction, references: float(prediction in references),
    "exact_match": metrics.exact_match,
    "f1": metrics.token_f1,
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


Found = tuple[dict[str, Estimate], Records]


def evaluate(fitter: Fitter, task: Task, examples: Sequence[Example]) -> Result:
    shapes = {"likelihood": _likelihood, "choice": _choice, "generation": _generation}
    found, records = (_documents if task.documents else shapes[task.kind])(fitter, task, examples)
    placed = [{"where": each.entry.where} | record for each, record in zip(examples, records, strict=True)]
    return Result(len(examples), found, placed)


def _context(fitter: Fitter, task: Task, example: Example, shots: int) -> str:
    """All that comes before the answer, with the `shots` demonstrations that are nearest to it."""
    # An encoder-decoder's answer starts a text of its own. Only demonstrations give the delimiter a meaning.
    delimited = example.prompt and (shots or not fitter.has_source)
    earlier: list[str] = [prompts.fixed(task.description)] if task.description else []
    earlier += example.demos[len(example.demos) - shots :]
    parts = (part for each in earlier for part in (each, prompts.fixed(task.separator)))
    context = prompts.join(*parts, example.prompt, prompts.fixed(task.delimiter if delimited else ""))
    return prompts.rstrip(context) if fitter.has_source else context


def _pairs(fitter: Fitter, example: Example, context: str, answers: Sequence[str]) -> list[Pair]:
    pairs = [fitter.split(context, prompts.lstrip(each) if fitter.has_source else each) for each in answers]
    if not all(ids for _, ids in pairs):
        raise UserError(f"{example.entry.where}: the tokenizer makes no token of the answer, or of a choice.")
    return from_one_place(pairs)


def _posed(fitter: Fitter, task: Task, example: Example, answers: Sequence[str]) -> tuple[dict, list[Pair]]:
    """All the answers get the same demonstrations: those that fit beside the longest."""

    @functools.cache
    def pairs(shots: int) -> list[Pair]:
        return _pairs(fitter, example, _context(fitter, task, example, shots), answers)

    shots = fitter.most_demos(len(example.demos), lambda n: all(map(fitter.fits, pairs(n))))
    return {"prompt": _context(fitter, task, example, shots), "shots": shots}, pairs(shots)


def _documents(fitter: Fitter, task: Task, examples: Sequence[Example]) -> Found:
    windows = fitter.score_documents([each.answers[0] for each in examples], task.window, task.stride)
    records = []
    for example, scores in zip(examples, map(total, windows), strict=True):
        if task.format == "wikitext":  # as published: on the original, and with a word for a space at an end
            original = evaluation_task.text(example.entry, "page")
            words = re.split(r"\s+", original)
        else:
            original = example.answers[0]
            words = original.split()
        sizes = {"tokens": scores.tokens, "words": len(words), "bytes": len(original.encode())}
        records.append({"log_probability": scores.log_probability} | sizes)
    if not any(record["tokens"] for record in records):
        raise UserError(f"The tokenizer makes no token of {', '.join(task.data)}.")

    def loss(unit: str) -> Estimate:
        if len(records) > 1:
            return metrics.ratio(
                [-each["log_probability"] for each in records], [each[unit] for each in records]
            )
        # One text has no spread, but its windows do.
        scale = records[0][unit] / records[0]["tokens"]
        return metrics.ratio([-w.log_probability for w in windows[0]], [w.tokens * scale for w in windows[0]])

    value, stderr = per_byte = loss("bytes")
    return {
        "perplexity": metrics.perplexity(loss("tokens")),
        "word_perplexity": metrics.perplexity(loss("words")),
        "byte_perplexity": metrics.perplexity(per_byte),
        "bits_per_byte": Estimate(value / math.log(2), stderr and stderr / math.log(2)),
    }, records


def _likelihood(fitter: Fitter, task: Task, examples: Sequence[Example]) -> Found:
    posed = [_posed(fitter, task, each, each.answers) for each in examples]
    scores = fitter.score([pair for _, (pair,) in posed])
    records = [
        record
        | {"answer": each.answers[0], "log_probability": score.log_probability, "tokens": score.tokens}
        | {"correct": score.greedy}
        for (record, _), each, score in zip(posed, examples, scores, strict=True)
    ]
    return {
        "accuracy": mean(score.greedy for score in scores),
        "perplexity": metrics.perplexity(mean(-score.log_probability for score in scores)),
    }, records


def _choice(fitter: Fitter, task: Task, examples: Sequence[Example]) -> Found:
    posed = [_posed(fitter, task, each, each.choices) for each in examples]
    pairs = [pair for _, own in posed for pair in own]
    if neutral := task.normalize == "unconditional":
        context = prompts.fixed(
            task.neutral + (task.delimiter if task.neutral and not fitter.has_source else "")
        )
        pairs += [pair for each in examples for pair in _pairs(fitter, each, context, each.choices)]
    scores = fitter.score(pairs)
    logs, tokens = np.array([each.log_probability for each in scores]), [each.tokens for each in scores]
    if np.isnan(logs).any():
        raise UserError("The model's log-probabilities are not numbers. Has its run diverged? See --step.")

    records, right, start = [], collections.defaultdict(list), 0
    for example, (record, _) in zip(examples, posed, strict=True):
        own = slice(start, start := start + len(example.choices))
        record |= {"choices": example.choices, "log_probabilities": logs[own].tolist(), "tokens": tokens[own]}
        normalized = {
            "none": logs[own],
            "token": logs[own] / tokens[own],
            "character": logs[own] / [len(choice) for choice in example.choices],
        }
        if neutral:
            record["unconditional"] = logs[len(logs) // 2 :][own].tolist()
            normalized["unconditional"] = logs[own] - record["unconditional"]
        answers = [n for n, choice in enumerate(example.choices) if choice in example.answers]
        for name, values in normalized.items():
            right[name].append(int(values.argmax()) in answers)
        prediction = int(normalized[task.normalize].argmax())
        records.append(
            record | {"answers": answers, "prediction": prediction, "correct": prediction in answers}
        )
    names = {"none": "sum", "token": "per_token", "character": "per_character"}
    found = {"accuracy": mean(right[task.normalize])} | _of_the_data_set(task, examples, records)
    return found | {f"accuracy_{names.get(way, way)}": mean(each) for way, each in right.items()}, records


def _of_the_data_set(task: Task, examples: Sequence[Example], records: Records) -> dict[str, Estimate]:
    """What SuperGLUE reports beside accuracy."""
    picked, true = np.array([(record["prediction"], record["answers"][0]) for record in records]).T
    fields = [example.entry.fields for example in examples]
    if task.format == "record":
        named = [(each["entities"][n], each["answers"]) for each, n in zip(fields, picked, strict=True)]
        return {name: mean(_OVERLAPS[name](*pair) for pair in named) for name in ("exact_match", "f1")}
    if task.format == "multirc":
        questions = collections.defaultdict(list)
        for n, example in enumerate(examples):
            questions[evaluation_task.fill("{paragraph}\n{question}", example.entry)].append(n)
        hits, yeses = (
            [each[own].sum() for own in questions.values()] for each in (picked & true, picked + true)
        )
        return {
            "exact_match": mean((picked[own] == true[own]).all() for own in questions.values()),
            "f1": metrics.ratio([2 * n for n in hits], yeses) if any(yeses) else Estimate(0.0, None),
        }
    if any(map(evaluation_task.names, task.choices)):
        return {}
    return {"macro_f1": metrics.macro_f1(true.tolist(), picked.tolist())}


def _generation(fitter: Fitter, task: Task, examples: Sequence[Example]) -> Found:
    longest = longest_output(fitter.engine.context, fitter.has_source, task.max_tokens)
    penalty = task.length_penalty if task.beams > 1 else 1.0
    sampling = Sampling(longest, temperature=0, stop=task.stop, beams=task.beams, length_penalty=penalty)

    def posed(example: Example) -> dict[str, Any]:
        def prompt(shots: int) -> str:  # the space before the answer is the model's to write
            return prompts.rstrip(_context(fitter, task, example, shots), " ")

        room = fitter.engine.room(longest)
        shots = fitter.most_demos(len(example.demos), lambda n: len(fitter.encode(prompt(n))) <= room)
        return {"prompt": prompt(shots), "shots": shots}

    records = [posed(example) for example in examples]
    outputs = fitter.generate([fitter.encode(record["prompt"]) for record in records], sampling)
    predictions = [_extracted(output, task.extract) for output in outputs]
    tokenizer = fitter.engine.tokenizer
    references = [[prompts.without_tokens(tokenizer, x).strip() for x in each.answers] for each in examples]
    overlaps = [name for name in task.metrics if name in _OVERLAPS]
    for record, output, prediction, answers in zip(records, outputs, predictions, references, strict=True):
        record |= {"output": output, "prediction": prediction, "answers": answers}
        record |= {name: _OVERLAPS[name](prediction, answers) for name in overlaps}
    found: dict[str, Estimate] = {}
    for name in task.metrics:
        if name in overlaps:
            found[name] = mean(record[name] for record in records)
        elif name == "rouge":
            found |= metrics.rouge(predictions, references)
        else:
            found[name] = metrics.bleu(predictions, references, "zh" if name == "bleu_zh" else "13a")
    return found, records


def _extracted(output: str, pattern: str | None) -> str:
    """A chain of thought comes to its answer last. An output without a match has given none."""
    if pattern is None:
        return output.strip()
    matches = list(re.finditer(pattern, output))
    return (matches[-1][min(1, matches[-1].re.groups)] or "").strip() if matches else ""
