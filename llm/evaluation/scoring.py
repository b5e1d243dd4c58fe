"""Running a few-shot task: log-likelihood, multiple choice, generation and perplexity."""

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
from llm.evaluation.examples import PromptExample
from llm.evaluation.metrics import Estimate, Result, mean
from llm.evaluation.task import FewShotTask, field_names, field_text, render
from llm.inference.sampling import SamplingParams, Score
from llm.tokenizer import prompts

if TYPE_CHECKING:
    from llm.inference.engine import Engine


Pair = tuple[list[int], list[int]]
"""The ids of a prompt and of its continuation."""
Progress = Callable[[int, int], None]
"""Takes how many sequences are done, and how many there are."""
Records = list[dict[str, Any]]
MetricsAndRecords = tuple[dict[str, Estimate], Records]

_DEFAULT_MAX_TOKENS = 128
_TRUNCATIONS = {
    "demos": "{:,} demonstration(s) did not fit the context of {} tokens, and were left out.",
    "prompts": "{:,} prompt(s) did not fit the context of {} tokens, and lost their beginning.",
    "answers": "{:,} answer(s) did not fit the context of {} tokens, and were scored in windows.",
    "outputs": "{:,} output(s) reached max_tokens before they ended.",
}


def check_has_decoder(config: ModelConfig) -> None:
    if not config.decoder:
        raise UserError(
            "An encoder-only model cannot continue a prompt, so it cannot take such a task. Give it a head "
            "with `llm finetune`, and score that with `llm eval --task classify` or the like."
        )


def check_window(max_scored_len: int, window: int | None, stride: int | None) -> None:
    for name, size in (("window", window), ("stride", stride)):
        if size and size > max_scored_len:
            raise UserError(
                f"The {name} ({size}) is over the {max_scored_len} tokens that the model can score at once."
            )


def resolve_max_tokens(context: int, has_source: bool, asked: int | None) -> int:
    if asked is None:
        return max(1, min(_DEFAULT_MAX_TOKENS, context - 1 if has_source else context // 2))
    if asked >= context:
        raise UserError(f"max_tokens ({asked}) must be below the model's context of {context}; lower it.")
    return asked


class EvalModel:
    """An engine as evaluation uses it: it truncates or windows texts to fit, and counts each time."""

    def __init__(self, engine: "Engine", progress: Progress = lambda done, total: None) -> None:
        check_has_decoder(engine.config)
        self.engine = engine
        self.truncations: collections.Counter[str] = collections.Counter()
        self._progress = progress
        # The last token of an answer is predicted and never read, which makes room for one before it.
        start = len(engine.template.document_start)
        self._max_scored_len = engine.context - (start if engine.has_source else start - 1)

    def warnings(self) -> list[str]:
        return [
            _TRUNCATIONS[what].format(n, self.engine.context) for what, n in self.truncations.items() if n
        ]

    def encode(self, text: str) -> list[int]:
        """The ids of a `prompts.Prompt`, or of plain text."""
        ids = self.engine.encode(text)  # refuses what the model cannot read
        if prompts.token_spans(self.engine.tokenizer, text):
            ids = self.engine.prompt_encoder.checked(prompts.encode(self.engine.tokenizer, text))
        return ids

    def encode_prompt(self, prompt: str) -> list[int]:
        """Without the special tokens that the engine puts around it, in case it spells them."""
        template = self.engine.template
        return prompts.strip_frame(self.encode(prompt), template.opening, template.closing)

    def encode_pair(self, context: str, continuation: str) -> Pair:
        """As lm-evaluation-harness: encoded as one text, with the space between them in the continuation."""
        stripped, joined = prompts.rstrip(context), prompts.join(context, continuation)
        if self.engine.has_source:
            target = self.encode(prompts.cut(joined, len(stripped)))
            return self.encode_prompt(stripped), prompts.strip_frame(
                target, self.engine.template.target_opening
            )
        whole = self.encode_prompt(joined)
        # A token that spans the two counts as continuation.
        shared = sum(itertools.takewhile(bool, map(operator.eq, self.encode_prompt(stripped), whole)))
        return whole[:shared], whole[shared:]

    def fits(self, pair: Pair) -> bool:
        prompt, continuation = pair
        return len(prompt) <= self.engine.max_prompt_len(len(continuation) - 1)

    def max_shots(self, shots: int, fits: Callable[[int], bool]) -> int:
        """How many of `shots` demonstrations can stay. `fits` says whether so many do."""
        if not shots or fits(shots):
            return shots
        kept = bisect.bisect(range(1, shots), False, key=lambda n: not fits(n))
        self.truncations["demos"] += shots - kept
        return kept

    def score(self, pairs: Sequence[Pair]) -> list[Score]:
        groups = []
        for prompt, ids in pairs:
            too_long = len(ids) > self._max_scored_len
            self.truncations["answers"] += too_long
            self.truncations["prompts"] += not too_long and not self.fits((prompt, ids))
            stride = max(1, self._max_scored_len // 2) if too_long else self._max_scored_len
            groups.append(self._windows(prompt, ids, stride, stride, None))
        return [sum_scores(scores) for scores in self._score_groups(groups)]

    def score_documents(
        self, texts: Sequence[str], window: int | None = None, stride: int | None = None
    ) -> list[list[Score]]:
        documents = (
            prompts.strip_frame(self.encode(text), self.engine.template.document_start) for text in texts
        )
        return self.score_rolling([], documents, window, stride)

    def score_rolling(
        self,
        prompt: list[int],
        documents: Iterable[list[int]],
        window: int | None = None,
        stride: int | None = None,
    ) -> list[list[Score]]:
        """Scores each token once: the first sliding window all it holds, a later one its last `stride`."""
        check_window(self._max_scored_len, window, stride)
        first = window or self._max_scored_len
        groups = [self._windows(prompt, ids, first, stride or first, window) for ids in documents]
        return self._score_groups(groups)

    def _windows(
        self, prompt: list[int], ids: list[int], first: int, stride: int, window: int | None
    ) -> list[Pair]:
        whole = prompt + ids
        starts = [len(prompt), *range(len(prompt) + first, len(whole), stride)]
        pairs = []
        for start, end in itertools.pairwise([*starts, len(whole)]):
            prompt_len = self.engine.max_prompt_len(end - start - 1)
            if window:
                prompt_len = min(prompt_len, window + 1 - (end - start))
            pairs.append((whole[max(0, start - prompt_len) : start], whole[start:end]))
        return pairs

    def _score_groups(self, groups: list[list[Pair]]) -> list[list[Score]]:
        pairs = [pair for group in groups for pair in group]
        scored = iter(self.engine.score(pairs, lambda done: self._progress(done, len(pairs))))
        return [list(itertools.islice(scored, len(group))) for group in groups]

    def generate(self, inputs: Sequence[list[int]], sampling: SamplingParams) -> list[str]:
        assert sampling.max_tokens
        max_len = self.engine.max_prompt_len(sampling.max_tokens)
        self.truncations["prompts"] += sum(len(prompt) > max_len for prompt in inputs)
        truncated = [prompt[max(0, len(prompt) - max_len) :] for prompt in inputs]
        completions = self.engine.generate(
            truncated, sampling, lambda done: self._progress(done, len(inputs))
        )
        self.truncations["outputs"] += sum(each.finish == "length" for each in completions)
        return [each.text for each in completions]


def align_choices(pairs: Sequence[Pair]) -> list[Pair]:
    """Gives the choices one prompt. If one merges with its last tokens, all are scored from before those."""
    start = min(len(prompt) for prompt, _ in pairs)
    return [(prompt[:start], prompt[start:] + ids) for prompt, ids in pairs]


def sum_scores(scores: Sequence[Score]) -> Score:
    return Score(
        math.fsum(score.log_probability for score in scores),
        sum(score.tokens for score in scores),
        all(score.greedy for score in scores),
    )


def evaluate(model: EvalModel, task: FewShotTask, examples: Sequence[PromptExample]) -> Result:
    by_kind = {"likelihood": _likelihood, "choice": _multiple_choice, "generation": _generation}
    run = _perplexity if task.documents else by_kind[task.kind]
    found, records = run(model, task, examples)
    records = [{"where": each.entry.where} | record for each, record in zip(examples, records, strict=True)]
    return Result(len(examples), found, records)


def _few_shot_prompt(model: EvalModel, task: FewShotTask, example: PromptExample, shots: int) -> str:
    """All that comes before the answer, with the `shots` demonstrations that are nearest to it."""
    has_source = model.engine.has_source
    # An encoder-decoder's answer starts a text of its own. Only demonstrations give the delimiter a meaning.
    delimiter = task.delimiter if example.prompt and (shots or not has_source) else ""
    earlier: list[str] = [prompts.fixed(task.description)] if task.description else []
    earlier += example.demos[len(example.demos) - shots :]
    parts = (part for each in earlier for part in (each, prompts.fixed(task.separator)))
    prompt = prompts.join(*parts, example.prompt, prompts.fixed(delimiter))
    return prompts.rstrip(prompt) if has_source else prompt


def _encode_answers(
    model: EvalModel, example: PromptExample, prompt: str, answers: Sequence[str]
) -> list[Pair]:
    if model.engine.has_source:
        answers = [prompts.lstrip(answer) for answer in answers]
    pairs = [model.encode_pair(prompt, answer) for answer in answers]
    if not all(ids for _, ids in pairs):
        raise UserError(f"{example.entry.where}: the tokenizer makes no token of the answer, or of a choice.")
    return align_choices(pairs)


def _encode_example(
    model: EvalModel, task: FewShotTask, example: PromptExample, answers: Sequence[str]
) -> tuple[dict[str, Any], list[Pair]]:
    """The start of its record, and a pair for each answer, with the demonstrations that fit the longest."""

    @functools.cache
    def pairs(shots: int) -> list[Pair]:
        return _encode_answers(model, example, _few_shot_prompt(model, task, example, shots), answers)

    shots = model.max_shots(len(example.demos), lambda n: all(map(model.fits, pairs(n))))
    return {"prompt": _few_shot_prompt(model, task, example, shots), "shots": shots}, pairs(shots)


def _perplexity(model: EvalModel, task: FewShotTask, examples: Sequence[PromptExample]) -> MetricsAndRecords:
    windows = model.score_documents([each.answers[0] for each in examples], task.window, task.stride)
    records = []
    for example, score in zip(examples, map(sum_scores, windows), strict=True):
        if task.format == "wikitext":  # as published: on the original, and with a word for a space at an end
            original = field_text(example.entry, "page")
            words = re.split(r"\s+", original)
        else:
            original = example.answers[0]
            words = original.split()
        sizes = {"tokens": score.tokens, "words": len(words), "bytes": len(original.encode())}
        records.append({"log_probability": score.log_probability} | sizes)
    if not any(record["tokens"] for record in records):
        raise UserError(f"The tokenizer makes no token of {', '.join(task.data)}.")

    def loss_per(unit: str) -> Estimate:
        if len(records) > 1:
            return metrics.ratio([-x["log_probability"] for x in records], [x[unit] for x in records])
        # One text has no spread, but its windows do.
        scale = records[0][unit] / records[0]["tokens"]
        return metrics.ratio([-w.log_probability for w in windows[0]], [w.tokens * scale for w in windows[0]])

    per_byte = loss_per("bytes")
    return {
        "perplexity": metrics.perplexity(loss_per("tokens")),
        "word_perplexity": metrics.perplexity(loss_per("words")),
        "byte_perplexity": metrics.perplexity(per_byte),
        "bits_per_byte": Estimate(
            per_byte.value / math.log(2), per_byte.stderr and per_byte.stderr / math.log(2)
        ),
    }, records


def _likelihood(model: EvalModel, task: FewShotTask, examples: Sequence[PromptExample]) -> MetricsAndRecords:
    encoded = [_encode_example(model, task, each, each.answers) for each in examples]
    records = [record for record, _ in encoded]
    scores = model.score([pair for _, (pair,) in encoded])
    for record, example, score in zip(records, examples, scores, strict=True):
        record |= {
            "answer": example.answers[0],
            "log_probability": score.log_probability,
            "tokens": score.tokens,
            "correct": score.greedy,
        }
    return {
        "accuracy": mean(score.greedy for score in scores),
        "perplexity": metrics.perplexity(mean(-score.log_probability for score in scores)),
    }, records


def _multiple_choice(
    model: EvalModel, task: FewShotTask, examples: Sequence[PromptExample]
) -> MetricsAndRecords:
    encoded = [_encode_example(model, task, each, each.choices) for each in examples]
    records = [record for record, _ in encoded]
    pairs = [pair for _, own in encoded for pair in own]
    conditional_count = len(pairs)
    if task.normalize == "unconditional":
        delimiter = task.delimiter if task.neutral and not model.engine.has_source else ""
        neutral = prompts.fixed(task.neutral + delimiter)
        pairs += [pair for each in examples for pair in _encode_answers(model, each, neutral, each.choices)]
    scores = model.score(pairs)
    logprobs = np.array([score.log_probability for score in scores])
    tokens = [score.tokens for score in scores]
    if np.isnan(logprobs).any():
        raise UserError("The model's log-probabilities are not numbers. Has its run diverged? See --step.")

    correct = collections.defaultdict(list)  # for each normalisation
    start = 0
    for example, record in zip(examples, records, strict=True):
        own = slice(start, start + len(example.choices))
        start = own.stop
        record |= {
            "choices": example.choices,
            "log_probabilities": logprobs[own].tolist(),
            "tokens": tokens[own],
        }
        normalized = {
            "none": logprobs[own],
            "token": logprobs[own] / tokens[own],
            "character": logprobs[own] / [len(choice) for choice in example.choices],
        }
        if task.normalize == "unconditional":
            record["unconditional"] = logprobs[conditional_count:][own].tolist()
            normalized["unconditional"] = logprobs[own] - record["unconditional"]
        answers = [n for n, choice in enumerate(example.choices) if choice in example.answers]
        for name, values in normalized.items():
            correct[name].append(int(values.argmax()) in answers)
        prediction = int(normalized[task.normalize].argmax())
        record |= {"answers": answers, "prediction": prediction, "correct": prediction in answers}

    found = {"accuracy": mean(correct[task.normalize])} | _superglue_metrics(task, examples, records)
    suffixes = {"none": "sum", "token": "per_token", "character": "per_character"}
    for name, values in correct.items():
        found[f"accuracy_{suffixes.get(name, name)}"] = mean(values)
    return found, records


def _superglue_metrics(
    task: FewShotTask, examples: Sequence[PromptExample], records: Records
) -> dict[str, Estimate]:
    """What SuperGLUE reports beside accuracy."""
    predicted, true = np.array([(record["prediction"], record["answers"][0]) for record in records]).T
    if task.format == "record":
        fields = [example.entry.fields for example in examples]
        entities = [each["entities"][n] for each, n in zip(fields, predicted, strict=True)]
        return metrics.text_metrics(("exact_match", "f1"), entities, [each["answers"] for each in fields])
    if task.format == "multirc":
        questions = collections.defaultdict(list)
        for n, example in enumerate(examples):
            questions[render("{paragraph}\n{question}", example.entry)].append(n)
        hits = [(predicted[own] & true[own]).sum() for own in questions.values()]
        positives = [(predicted[own] + true[own]).sum() for own in questions.values()]
        return {
            "exact_match": mean((predicted[own] == true[own]).all() for own in questions.values()),
            "f1": metrics.ratio([2 * n for n in hits], positives) if any(positives) else Estimate(0.0, None),
        }
    if any(map(field_names, task.choices)):  # the choices are no classes
        return {}
    return {"macro_f1": metrics.macro_f1(true.tolist(), predicted.tolist())}


def _generation(model: EvalModel, task: FewShotTask, examples: Sequence[PromptExample]) -> MetricsAndRecords:
    engine = model.engine
    max_tokens = resolve_max_tokens(engine.context, engine.has_source, task.max_tokens)
    max_prompt_len = engine.max_prompt_len(max_tokens)
    penalty = task.length_penalty if task.beams > 1 else 1.0
    sampling = SamplingParams(
        max_tokens, temperature=0, stop=task.stop, beams=task.beams, length_penalty=penalty
    )

    def new_record(example: PromptExample) -> dict[str, Any]:
        def prompt(shots: int) -> str:  # the space before the answer is the model's to write
            return prompts.rstrip(_few_shot_prompt(model, task, example, shots), " ")

        shots = model.max_shots(
            len(example.demos), lambda n: len(model.encode_prompt(prompt(n))) <= max_prompt_len
        )
        return {"prompt": prompt(shots), "shots": shots}

    records = [new_record(example) for example in examples]
    outputs = model.generate([model.encode_prompt(record["prompt"]) for record in records], sampling)
    predictions = [_extract_answer(output, task.extract) for output in outputs]
    references = [
        [prompts.without_tokens(engine.tokenizer, answer).strip() for answer in each.answers]
        for each in examples
    ]
    for record, output, prediction, answers in zip(records, outputs, predictions, references, strict=True):
        record |= {"output": output, "prediction": prediction, "answers": answers}
        for name in task.metrics:
            if name in metrics.PER_EXAMPLE:
                record[name] = metrics.PER_EXAMPLE[name](prediction, answers)
    return metrics.text_metrics(task.metrics, predictions, references), records


def _extract_answer(output: str, pattern: str | None) -> str:
    """A chain of thought comes to its answer last. An output without a match has given none."""
    if pattern is None:
        return output.strip()
    matches = list(re.finditer(pattern, output))
    if not matches:
        return ""
    last = matches[-1]
    return (last[1 if last.re.groups else 0] or "").strip()
