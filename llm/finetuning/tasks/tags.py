"""A tag for each word, read at its first subword."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from llm.data.vocabulary import Vocabulary
from llm.evaluation.metrics import Estimate, of_entities, ratio
from llm.finetuning.entities import as_bio, entities, marks_entities
from llm.finetuning.examples import Example, Examples
from llm.finetuning.labels import Outputs
from llm.finetuning.tasks.base import Encoded, Prediction, Task, warn_of, width, with_targets


class Tag(Task):
    @property
    def main(self) -> str:
        return "f1" if marks_entities(self.config.labels) else "accuracy"

    @functools.cached_property
    def _word(self) -> Callable[[str], list[int]]:
        """A word's ids as they are inside a sentence."""
        encode, tokenizer = self.template.encode, self.template.tokenizer
        space = "" if encode("a") + encode("b") == encode("a b") else " "
        unknown = Vocabulary(tokenizer).find("<unk>")

        @functools.cache
        def word(text: str) -> list[int]:
            is_token = self.config.special_tokens == "parse" and text in tokenizer.special_tokens
            ids = self.field_ids(text if is_token else space + text)
            return ids or [tokenizer.eos if unknown is None else unknown]

        return word

    @functools.cached_property
    def _outputs(self) -> Outputs:
        return Outputs(self.config.labels)

    def _gold(self, example: Example) -> list[str]:
        """In the head's spelling, where it has that tag."""
        names, find = self.config.labels, self._outputs.find
        return [tag if (n := find(tag)) is None else names[n] for tag in example.label]

    def _targets(self, example: Example) -> list[int]:
        outputs, targets = self._outputs, []
        for n, tag in enumerate(as_bio(self._gold(example)), 1):
            if outputs.find(tag) is None and tag[:2] == "B-" and outputs.find(f"I{tag[1:]}") is not None:
                tag = f"I{tag[1:]}"  # a head that only tells inside from outside
            targets.append(outputs.index(tag, f"{example.where}, word {n}"))
        return targets

    def _parts(self, example: Example, room: int) -> Iterator[tuple[list[int], list[int]]]:
        """A sentence longer than a row goes on in the next. Each part's ids, and its words' places."""
        ids: list[int] = []
        places: list[int] = []
        for pieces in map(self._word, example.texts):
            if ids and len(ids) + len(pieces) > room:
                yield ids, places
                ids, places = [], []
            places.append(len(ids))
            ids += pieces
        yield ids, places

    def encode(self, examples: Examples) -> Encoded:
        template, room = self.template, self.template.room(self.longest, 1)
        rows, owners, notes, tags = [], [], [], []
        for number, example in enumerate(examples):
            tags += self._targets(example) if examples.labelled else [0] * len(example.texts)
            for ids, places in self._parts(example, room):
                rows.append(row := template.row([ids], self.longest))
                owners.append(number)
                notes.append(np.array(places, int) + row.starts[0])
        warn_of(
            examples,
            np.flatnonzero(np.bincount(owners) > 1).tolist(),
            f"pass {self.longest} tokens, and are read in parts",
        )
        warn_of(
            examples, (n for n, row in zip(owners, rows, strict=True) if row.cut), "have a word cut short"
        )
        batch = template.batch(rows, width((row.ids for row in rows), self.longest))
        targets_NT, weights_NT = np.zeros((2, *batch.tokens.ids.shape), np.int32)
        where = _first_subwords(notes)
        targets_NT[where], weights_NT[where] = tags, examples.labelled
        return Encoded(with_targets(batch, targets_NT, weights_NT), np.array(owners), notes)

    def predictions(self, examples: Examples, encoded: Any, outputs: Any) -> list[Prediction]:
        best = iter(np.asarray(outputs)[_first_subwords(encoded.notes)].argmax(-1).tolist())
        found = []
        for example in examples:
            tags = [self.config.labels[next(best)] for _ in example.texts]
            named = [x._asdict() | {"text": " ".join(example.texts[x.start : x.end])} for x in entities(tags)]
            found.append({"tokens": list(example.texts), "tags": tags, "entities": named})
        return found

    def metrics(self, examples: Examples, predictions: Sequence[Prediction]) -> dict[str, Estimate]:
        true, ours = [as_bio(self._gold(x)) for x in examples], [as_bio(x["tags"]) for x in predictions]
        right = [sum(map(str.__eq__, *pair)) for pair in zip(true, ours, strict=True)]
        accuracy = {"accuracy": ratio(right, [len(tags) for tags in true])}
        if self.main != "f1":
            return accuracy
        return of_entities([entities(tags) for tags in true], [entities(tags) for tags in ours]) | accuracy


def _first_subwords(notes: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The row and the place of every word, in order."""
    return np.arange(len(notes)).repeat([len(places) for places in notes]), np.concatenate(notes)
