"""What the page compares: each logged value, with the groups of runs in which it means the same."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llm.data.validation_set import FULL_SHARES
from llm.reporting.runs import Summary
from llm.scaling import comparing


class Group(NamedTuple):
    runs: list[int]
    """Their places among the page's."""
    conditions: dict[str, Any]
    """Those in which it differs from another group."""


class Measure(NamedTuple):
    key: str
    """In the log."""
    groups: list[Group]

    def mark(self, run: int) -> str:
        """What follows a value or a title, to say which group it is of."""
        number = next((n for n, group in enumerate(self.groups, 1) if run in group.runs), 0)
        return f" (group {number})" if number and len(self.groups) > 1 else ""


def training_loss(runs: Sequence[Summary]) -> Measure:
    return _measure("loss", {n: _of_training(run) for n, run in enumerate(runs)})


def evaluations(runs: Sequence[Summary]) -> Iterator[Measure]:
    """Of a corpus, only the loss; or bits per byte, where the runs' tokenizers differ."""
    logged: dict[str, list[int]] = {}
    for n, run in enumerate(runs):
        for key in dict.fromkeys(key for record in run.records for key in record if key.startswith("eval/")):
            logged.setdefault(key, []).append(n)
    for key, places in logged.items():
        name, _, metric = key.removeprefix("eval/").rpartition("/")
        losses, in_bits = (logged.get(f"eval/{name}/{each}", []) for each in ("loss", "bits_per_byte"))
        by_bytes = len({runs[n].run.record.fingerprint for n in losses}) > 1
        conditions = {}
        for n in places:
            run, recipe = runs[n], runs[n].run.recipe
            if recipe.finetune or name in recipe.eval.tasks:
                conditions[n] = _of_a_task(run, name, metric)
            elif metric == ("bits_per_byte" if by_bytes and n in in_bits else "loss"):
                conditions[n] = _of_a_corpus(run, name, metric)
        if conditions:
            yield _measure(key, conditions)


def _measure(key: str, conditions: dict[int, dict[str, Any]]) -> Measure:
    keys = comparing.differing(list(conditions.values()))
    groups: dict[str, Group] = {}
    for n, found in conditions.items():
        own = {name: found.get(name) for name in keys}
        groups.setdefault(json.dumps(own), Group([], own)).runs.append(n)
    return Measure(key, list(groups.values()))


def _of_training(run: Summary) -> dict[str, Any]:
    recipe = run.run.recipe
    found = comparing.conditions(recipe) | run.tokenizer | run.contents(*run.inputs)
    del found["eval.tokens"]
    found["objective.label_smoothing"] = recipe.objective.label_smoothing
    found["data.temperature"], found["data.size_limit"] = recipe.data.temperature, recipe.data.size_limit
    total = sum(corpus.weight for corpus in recipe.data.corpora.values()) or 1
    for name, corpus in recipe.data.corpora.items():
        found[f"share of {name}"] = float(f"{corpus.weight / total:.6g}")
        found[f"data.corpora.{name}.schedule"] = corpus.schedule
    return found


def _of_a_corpus(run: Summary, name: str, metric: str) -> dict[str, Any]:
    found = comparing.conditions(run.run.recipe)
    if len(run.inputs) > FULL_SHARES:  # then each may be evaluated on fewer tokens
        found["corpora that share eval.tokens"] = len(run.inputs)
    if metric == "bits_per_byte":
        return found | {f"text of {name}": run.text(name)}
    return found | run.tokenizer | run.contents(name)


def _of_a_task(run: Summary, name: str, metric: str) -> dict[str, Any]:
    recipe = run.run.recipe
    if recipe.finetune:
        found = {"finetune.task": recipe.finetune.task, **run.contents(name)}
    else:
        found = {f"eval.tasks.{name}.{key}": value for key, value in recipe.eval.tasks[name]}
    # A task that scores whole texts gives `perplexity` per token; any other, per answer.
    has_words = any(f"eval/{name}/word_perplexity" in record for record in run.records)
    per_token = metric == "loss" or (metric == "perplexity" and has_words)
    return found | run.tokenizer if per_token else found
