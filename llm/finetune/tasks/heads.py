"""Tasks whose head reads one token for the whole input: a class, a score, or one of several choices.

A tag for each word, read at its first subword.

An answer as its first and last token in a context, which is read in windows (Devlin et al. 2019, §4.2).
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from llm.config.finetune import SPAN_WINDOW
from llm.data.noise import Vocabulary
from llm.errors import UserError
from llm.evaluation.metrics import Estimate, mean, of_answers, of_classes, of_entities, of_scores, ratio
from llm.finetune.examples import Example, Examples
from llm.finetune.labels import Outputs, as_bio, entities, marks_entities
from llm.finetune.tasks.base import Encoded, Prediction, Task, softmax, warn_of, width, with_targets
from llm.finetune.template import Row
from llm.tokenizer import prompts

QUESTION = 64  # tokens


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


class Span(Task):
    """A window without the answer points at the token that stands for the whole input."""

    main, head_labels = "f1", ("start", "end")

    @property
    def longest(self) -> int:
        return self.seq_len or min(SPAN_WINDOW, self.template.limit)

    def _null(self, row: Row) -> int:
        return 0 if self.template.model.family == "encoder-decoder" else self.template.read_at(row)

    def _locate(self, context: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and the characters of each. A special token has none, so it is no answer."""
        tokenizer, done = self.template.tokenizer, 0
        ids, spans = [], []
        for start, end in [*prompts.token_spans(tokenizer, self.field(context)), (len(context),) * 2]:
            own, places = tokenizer.locate(context[done:start])
            ids.append(own)
            spans.append(places + done)
            if start < end:
                ids.append(np.array([tokenizer.special_tokens[context[start:end]]]))
                spans.append(np.array([[start, start]]))
            done = end
        return np.concatenate(ids), np.concatenate(spans)

    def encode(self, examples: Examples) -> Encoded:
        template, room = self.template, self.template.room(self.longest, 2)
        locate = functools.lru_cache(16)(self._locate)  # questions share their contexts
        # Where the last token of an encoder's input is its summary, the context comes first, as in XLNet.
        side = int(template.place == "first" or template.model.family != "encoder")
        rows, owners, notes, targets = list[Row](), [], [], []
        cut, lost, overlong = [], [], []
        for number, example in enumerate(examples):
            whole, (context, spans) = self.field_ids(example.texts[0]), locate(example.texts[1])
            question, answer = whole[: min(QUESTION, room // 2)], _tokens_of(example, spans)
            size, held = room - len(question), False
            step = min(self.config.stride, size)
            for begin in range(0, max(len(context) - size, 0) + step, step):
                window = context[begin : begin + size].tolist()
                row = template.row([question, window] if side else [window, question], self.longest)
                at = row.starts[side]
                if answer and begin <= answer[0] and answer[1] < begin + size:
                    targets.append([at + token - begin for token in answer])
                    held = True
                else:
                    targets.append([self._null(row)] * 2)
                rows.append(row)
                owners.append(number)
                notes.append(np.pad(spans[begin : begin + size].astype(np.int32), ((at, 0), (0, 0))))
            cut += [number] * (len(question) < len(whole))
            lost += [number] * (bool(answer) and not held)
            overlong += [number] * bool(answer and answer[1] - answer[0] >= self.config.max_answer)
        warn_of(examples, cut, f"have their question cut to {min(QUESTION, room // 2)} tokens")
        warn_of(examples, lost, "have an answer that no window holds; see data.seq_len and finetune.stride")
        warn_of(
            examples, overlong, f"have an answer past finetune.max_answer, {self.config.max_answer} tokens"
        )

        batch = template.batch(rows, width((row.ids for row in rows), self.longest))
        allowed_NT = np.zeros(batch.tokens.ids.shape, bool)
        for allowed_T, row, spans in zip(allowed_NT, rows, notes, strict=True):
            allowed_T[: len(spans)], allowed_T[self._null(row)] = spans[:, 0] < spans[:, 1], True
        nulls = [self._null(row) for row in rows]
        weights_N = np.full(len(rows), examples.labelled)
        batch = with_targets(
            batch, np.array(targets, np.int32) * weights_N[:, None], weights_N, allowed=allowed_NT
        )
        return Encoded(batch, np.array(owners), list(zip(notes, nulls, strict=True)))

    def predictions(self, examples: Examples, encoded: Any, outputs: Any) -> list[Prediction]:
        """The span with the highest sum of logits in any window; or none, if every window prefers that."""
        best = [(-np.inf, 0, 0, 0.0)] * len(examples)
        least = [(np.inf, 0, 0, 0.0)] * len(examples)
        for owner, (spans, null), logits_T2 in zip(
            encoded.owners, encoded.notes, np.asarray(outputs), strict=True
        ):
            places = np.flatnonzero(spans[:, 0] < spans[:, 1])
            starts, ends = logits = logits_T2[[*places, null]].T.astype(np.float64)
            shares = softmax(logits)
            least[owner] = min(least[owner], (starts[-1] + ends[-1], 0, 0, shares[0, -1] * shares[1, -1]))
            if len(places):
                apart = places - places[:, None]
                sums = np.where(
                    (apart >= 0) & (apart < self.config.max_answer), starts[:-1, None] + ends[:-1], -np.inf
                )
                first, last = np.unravel_index(sums.argmax(), sums.shape)
                span = spans[places[first], 0], spans[places[last], 1]
                best[owner] = max(best[owner], (sums[first, last], *span, shares[0, first] * shares[1, last]))
        found = []
        for example, some, none in zip(examples, best, least, strict=True):
            _, start, end, share = none if self.config.unanswerable and none[0] > some[0] else some
            offsets = {"start": int(start), "end": int(end)} if end else {"start": None, "end": None}
            found.append({"answer": example.texts[1][start:end], **offsets, "probability": float(share)})
        return found

    def metrics(self, examples: Examples, predictions: Sequence[Prediction]) -> dict[str, Estimate]:
        true = [[text for text, _ in example.label] for example in examples]
        return of_answers(true, [each["answer"] for each in predictions])


def _tokens_of(example: Example, spans: np.ndarray) -> tuple[int, int] | None:
    """The first and the last of its first answer."""
    if not example.label:
        return None
    (text, start), *_ = example.label
    inside = np.flatnonzero(np.maximum(spans[:, 0], start) < np.minimum(spans[:, 1], start + len(text)))
    if not len(inside):
        raise UserError(f"{example.where}: the tokenizer drops all of the answer, {text!r:.60}.")
    return int(inside[0]), int(inside[-1])
