"""Tasks in which the model writes its answer: a target, or any label as text (Raffel et al. 2020)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llm.errors import UserError
from llm.evaluation.metrics import Estimate, bleu, exact_match, mean, rouge
from llm.finetune import labels
from llm.finetune.examples import Example, Examples
from llm.finetune.tasks.base import Encoded, Prediction, Task, warn_of, width
from llm.finetune.tasks.heads import Choice, Classify, Regress, Span
from llm.finetune.template import padded
from llm.tokenizer import prompts
from llm.types import Batch

_WRITTEN = 256  # tokens, unless a target's length is given


class TextToText(Task):
    """The rows are those that the engine makes of a prompt and its continuation."""

    generates = True

    @property
    def main(self) -> str:
        return "bleu" if self.config.task == "seq2seq" else "rougeL"

    @property
    def longest(self) -> int:
        """Also of a span task, whose windows are only for a head."""
        return self.seq_len or self.template.limit

    @property
    def _alone(self) -> bool:
        """One stack reads the prompt and writes after it."""
        return self.template.model.family == "decoder"

    def _source(self, example: Example) -> str:
        return " ".join(filter(None, example.texts))

    def _target(self, example: Example) -> str:
        return example.label[0]

    def _prediction(self, example: Example, text: str) -> Prediction:
        return {"text": text}

    def _within(self, source: list[int], room: int) -> list[int]:
        if room < 1:
            raise UserError(f"A data.seq_len of {self.longest} leaves no room for a text. Raise it.")
        return source[-room:] if self.template.keeps_end else source[:room]

    def _prompt(self, example: Example) -> str:
        prefix = prompts.fixed(self.config.prefix) if self.config.parse_prefix else self.config.prefix
        return prompts.join(prefix, self.field(self._source(example)))

    def _prompt_ids(self, text: str) -> list[int]:
        special = self.template.special
        return prompts.unframed(
            prompts.encode(self.template.tokenizer, text), special.opening, special.closing
        )

    def _sides(self, example: Example) -> tuple[list[int], list[int]]:
        prompt, target = self._prompt(example), ""
        source = self._prompt_ids(prompt)
        if example.label is not None:
            # A decoder writes a line end first, so that its prompt needs no mark that users must know of.
            target = "\n" if self._alone and self.config.task != "complete" else ""
            target += self._target(example)
        if self.config.task != "classify":  # a class's name is read back from the decoded text
            target = self.field(target)
        # Some tokenizers would put a space before a text that stands alone.
        if (
            self._alone
            and (joined := self._prompt_ids(prompts.join(prompt, target)))[: len(source)] == source
        ):
            return source, joined[len(source) :]
        ids = prompts.encode(self.template.tokenizer, target)
        return source, prompts.unframed(ids, self.template.special.target_opening)

    def _end(self, target: list[int]) -> list[int]:
        """The end-of-text id, unless the target spells an end. Chat formats put a line end after theirs."""
        tokenizer = self.template.tokenizer
        ends = {tokenizer.eos, *self.template.special.ends}
        if self.config.special_tokens == "parse":
            last = max((n for n, i in enumerate(target) if i in ends), default=None)
            if last is not None and not tokenizer.decode(target[last + 1 :]).strip():
                return []
        return [tokenizer.eos]

    def encode(self, examples: Examples) -> Encoded:
        special, eos = self.template.special, self.template.tokenizer.eos
        room, most = self.longest - len(special.around(())), self.target_len or self.longest
        sources, targets, cut = [], [], []
        for number, example in enumerate(examples):
            source, target = self._sides(example)
            target = [*special.target_opening, *target, *self._end(target)]  # one that is cut has no end
            if self._alone:  # the last token is no input; a long target leaves its prompt a quarter
                kept = target[: min(most, room + 1 - max(1, min(len(source), room // 4)))]
                prompt = self._within(source, room + 1 - len(kept))
            else:
                kept, prompt = target[:most], self._within(source, room)
            cut += [number] * (len(prompt) + len(kept) < len(source) + len(target))
            sources.append(special.around(prompt) or [eos])
            targets.append(kept)
        limits = f"data.seq_len, {self.longest} tokens" + f", or data.target_len, {most}" * (
            most != self.longest
        )
        warn_of(examples, cut, f"are cut to {limits}")
        batch = self._continued(sources, targets) if self._alone else self._translated(sources, targets, most)
        weights = {name: x.astype(np.float32) * examples.labelled for name, x in batch.weights.items()}
        return Encoded(batch._replace(weights=weights), np.arange(len(examples)))

    def _continued(self, sources: list[list[int]], targets: list[list[int]]) -> Batch:
        pairs = list(zip(sources, targets, strict=True))
        rows = [prompt + target[:-1] for prompt, target in pairs]
        T = width(rows, self.longest)
        tokens = self.template.tokens(rows, T, 1)
        if self.template.special.prefix:
            tokens = tokens._replace(ranks=padded([[*[0] * len(p), *range(1, len(t))] for p, t in pairs], T))
        weights_NT = padded([[0] * (len(p) - 1) + [1] * len(t) for p, t in pairs], T)
        return Batch(tokens, padded([p[1:] + t for p, t in pairs], T), {"next_token": weights_NT})

    def _translated(self, sources: list[list[int]], targets: list[list[int]], most: int) -> Batch:
        template, start, T = self.template, self.template.special.start, width(targets, most)
        assert start is not None
        tokens = template.tokens([[start, *target[:-1]] for target in targets], T, 1)
        source = template.tokens(sources, width(sources, self.longest), 0)
        return Batch(tokens, padded(targets, T), {"target_token": tokens.segments}, source)

    @property
    def max_tokens(self) -> int:
        limit, opening = self.template.limit, len(self.template.special.target_opening)
        return min(
            self.target_len or min(_WRITTEN, limit // 2),
            limit * 3 // 4 if self._alone else limit - opening - 1,
        )

    def prompts(self, examples: Examples) -> list[list[int]]:
        template = self.template
        longest = min(self.longest, template.limit - self.max_tokens) if self._alone else self.longest
        whole = [self._prompt_ids(self._prompt(example)) for example in examples]
        room = longest - len(template.special.around(()))
        warn_of(
            examples,
            (n for n, ids in enumerate(whole) if len(ids) > room),
            f"have a prompt cut to {room} tokens",
        )
        return [self._within(ids, room) for ids in whole]

    def predictions(self, examples: Examples, encoded: Any, outputs: Any) -> list[Prediction]:
        texts = outputs if self.config.task == "complete" else map(str.strip, outputs)
        return [self._prediction(*pair) for pair in zip(examples, texts, strict=True)]

    def metrics(self, examples: Examples, predictions: Sequence[Prediction]) -> dict[str, Estimate]:
        tokenizer = self.template.tokenizer
        ours = [each["text"].strip() for each in predictions]
        true = [
            [prompts.without_tokens(tokenizer, self.field(x)).strip() for x in each.label]
            for each in examples
        ]
        same = mean(map(exact_match, ours, true))
        return {"exact_match": same, "bleu": bleu(ours, true), **rouge(ours, true)}


class _OneOrPair(TextToText):
    def _source(self, example: Example) -> str:
        if self.config.both_orders:
            raise UserError("finetune.both_orders needs a head; set finetune.text_to_text=false.")
        first, *rest = example.texts
        return f"sentence1: {first} sentence2: {rest[0]}" if rest else first


class TextToTextClassify(_OneOrPair, Classify):
    main, metrics = Classify.main, Classify.metrics

    @property
    def max_tokens(self) -> int:
        return min(
            super().max_tokens, 2 + max(len(self.template.encode(f"\n{x}")) for x in self.config.labels)
        )

    def _target(self, example: Example) -> str:
        return self.config.labels[labels.Outputs(self.config.labels).index(example.label, example.where)]

    def _prediction(self, example: Example, text: str) -> Prediction:
        """A text that is no label is wrong. A label may have characters that the tokenizer cannot spell."""
        names, decode = self.config.labels, self.template.tokenizer.decode
        found = next((name for name in names if name.casefold() == text.casefold()), None)
        return {
            "label": found
            or next((x for x in names if decode(self.template.encode(x)).strip() == text != ""), None),
            "text": text,
        }


class TextToTextRegress(_OneOrPair, Regress):
    main, metrics = Regress.main, Regress.metrics

    @property
    def max_tokens(self) -> int:
        return min(super().max_tokens, 24)

    def _target(self, example: Example) -> str:
        return np.format_float_positional(example.label, precision=2, fractional=False, trim="0")

    def _prediction(self, example: Example, text: str) -> Prediction:
        return {"score": labels.number(text), "text": text}


class TextToTextChoice(TextToText, Choice):
    main, metrics = Choice.main, Choice.metrics

    @property
    def max_tokens(self) -> int:
        return min(super().max_tokens, 8)

    def _source(self, example: Example) -> str:
        choices = (f"choice{n}: {choice}" for n, choice in enumerate(example.choices, 1))
        return f"{' '.join(choices)} question: {super()._source(example)}"

    def _target(self, example: Example) -> str:
        return str(example.label + 1)

    def _prediction(self, example: Example, text: str) -> Prediction:
        choice = {str(n + 1): n for n in range(len(example.choices))}.get(text)
        return {"choice": choice, "text": text if choice is None else example.choices[choice]}


class TextToTextSpan(TextToText, Span):
    main, metrics = Span.main, Span.metrics

    @property
    def max_tokens(self) -> int:
        return min(super().max_tokens, self.config.max_answer + 2)

    def _source(self, example: Example) -> str:
        question, context = example.texts
        parts = [f"question: {question}", f"context: {context}"]
        return " ".join(parts[::-1] if self.template.keeps_end else parts)  # a cut spares the question

    def _target(self, example: Example) -> str:
        return example.label[0][0] if example.label else ""

    def _prediction(self, example: Example, text: str) -> Prediction:
        start = example.texts[1].find(text) if text else -1
        offsets = {"start": start, "end": start + len(text)} if start >= 0 else {"start": None, "end": None}
        return {"answer": text, **offsets}
