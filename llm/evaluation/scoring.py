"""Running a task's examples through a model: one function for each shape of task."""

import collections
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from llm.errors import UserError
from llm.evaluation import metrics, placeholders
from llm.evaluation.context import Fitter, Pair, from_one_place, longest_output, total
from llm.evaluation.examples import Example
from llm.evaluation.metrics import Estimate, Result, mean
from llm.evaluation.task import Task
from llm.inference.sampling import Sampling
from llm.tokenizer import prompts

Records = list[dict[str, Any]]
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
            original = placeholders.text(example.entry, "page")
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
            questions[placeholders.fill("{paragraph}\n{question}", example.entry)].append(n)
        hits, yeses = (
            [each[own].sum() for own in questions.values()] for each in (picked & true, picked + true)
        )
        return {
            "exact_match": mean((picked[own] == true[own]).all() for own in questions.values()),
            "f1": metrics.ratio([2 * n for n in hits], yeses) if any(yeses) else Estimate(0.0, None),
        }
    if any(map(placeholders.names, task.choices)):
        return {}
    return {"macro_f1": metrics.macro_f1(true.tolist(), picked.tolist())}


_OVERLAPS = {
    "accuracy": lambda prediction, references: float(prediction in references),
    "exact_match": metrics.exact_match,
    "f1": metrics.token_f1,
}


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
