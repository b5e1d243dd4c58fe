"""Tasks whose head reads one token for the whole input: a class, a score, or one of several choices."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from llm.errors import UserError
from llm.evaluation.metrics import Estimate, mean, of_classes, of_scores
from llm.finetuning.examples import Example, Examples
from llm.finetuning.labels import Outputs
from llm.finetuning.tasks.base import Encoded, Prediction, Task, softmax, warn_of, width, with_targets


class _Whole(Task):
    def _inputs(self, example: Example) -> Sequence[Sequence[list[int]]]:
        """The texts of each of its rows."""
        texts = [self.field_ids(text) for text in example.texts]
        both = self.config.both_orders
        if both and len(texts) == 1:
            raise UserError("finetune.both_orders needs a pair of texts; name them with --text-field a,b.")
        if both is None:
            both = self.config.task == "regress" and self.template.layout == "extract" and len(texts) == 2
        return [texts, texts[::-1]] if both else [texts]

    def _targets(self, examples: Examples) -> np.ndarray:
        return np.array([example.label or 0 for example in examples], np.int32)

    def encode(self, examples: Examples) -> Encoded:
        template, N = self.template, len(examples)
        groups = [[template.row(texts, self.longest) for texts in self._inputs(each)] for each in examples]
        cut = (n for n, group in enumerate(groups) if any(row.cut for row in group))
        warn_of(examples, cut, f"are cut to {self.longest} tokens")
        C = max(map(len, groups))
        present_NC = np.arange(C) < np.array([len(group) for group in groups])[:, None]
        rows = [group[min(n, len(group) - 1)] for group in groups for n in range(C)]
        batch = template.batch(rows, width((row.ids for row in rows), self.longest))
        batch = batch._replace(
            places=np.array([[template.read_at(row)] for row in rows], np.int32),
            weights={name: x * present_NC.reshape(-1, 1) for name, x in batch.weights.items()},
        )
        extras = {"allowed": present_NC} if self.config.task == "choice" else {}
        if C > 1:  # each example's rows get an axis of their own
            batch = jax.tree.map(lambda x: x.reshape(N, C, -1), batch)
        return Encoded(
            with_targets(batch, self._targets(examples), np.full(N, examples.labelled), **extras),
            np.arange(N),
        )


class Classify(_Whole):
    main = "accuracy"

    def _targets(self, examples: Examples) -> np.ndarray:
        outputs = Outputs(self.config.labels)
        return np.array(
            [0 if x.label is None else outputs.index(x.label, x.where) for x in examples], np.int32
        )

    def predictions(self, examples: Examples, encoded: Any, outputs: Any) -> list[Prediction]:
        return [
            {"label": self.config.labels[each.argmax()], "probability": float(each.max())}
            for each in softmax(np.asarray(outputs))
        ]

    def metrics(self, examples: Examples, predictions: Sequence[Prediction]) -> dict[str, Estimate]:
        places = {name: n for n, name in enumerate(self.config.labels)}
        return of_classes(self._targets(examples).tolist(), [places.get(x["label"], -1) for x in predictions])


class Regress(_Whole):
    main, head_labels = "pearson", ("score",)

    def _targets(self, examples: Examples) -> np.ndarray:
        return np.array([example.label or 0 for example in examples], np.float32)

    def predictions(self, examples: Examples, encoded: Any, outputs: Any) -> list[Prediction]:
        return [{"score": float(score)} for score in np.reshape(outputs, len(examples))]

    def metrics(self, examples: Examples, predictions: Sequence[Prediction]) -> dict[str, Estimate]:
        unread = (n for n, each in enumerate(predictions) if each["score"] is None)
        warn_of(examples, unread, "got a text that is no number, which counts as 0")
        return of_scores([x.label for x in examples], [x["score"] or 0.0 for x in predictions])


class Choice(_Whole):
    main, head_labels = "accuracy", ("score",)

    def _inputs(self, example: Example) -> Sequence[Sequence[list[int]]]:
        context = self.field_ids(" ".join(example.texts))
        return [[context, self.field_ids(choice)] for choice in example.choices]

    def predictions(self, examples: Examples, encoded: Any, outputs: Any) -> list[Prediction]:
        found = []
        for example, logits in zip(examples, np.reshape(outputs, (len(examples), -1)), strict=True):
            shares = softmax(logits[: len(example.choices)])
            best = int(shares.argmax())
            found.append({"choice": best, "text": example.choices[best], "probability": float(shares[best])})
        return found

    def metrics(self, examples: Examples, predictions: Sequence[Prediction]) -> dict[str, Estimate]:
        pairs = zip(examples, predictions, strict=True)
        return {"accuracy": mean(example.label == ours["choice"] for example, ours in pairs)}
