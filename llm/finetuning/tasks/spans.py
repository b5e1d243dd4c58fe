"""An answer as its first and last token in a context, which is read in windows (Devlin et al. 2019, §4.2)."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from llm.errors import UserError
from llm.evaluation.metrics import Estimate, of_answers
from llm.finetuning.config import SPAN_WINDOW
from llm.finetuning.examples import Example, Examples
from llm.finetuning.tasks.base import Encoded, Prediction, Task, softmax, warn_of, width, with_targets
from llm.finetuning.template import Row
from llm.tokenizer import prompts

QUESTION = 64  # tokens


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
