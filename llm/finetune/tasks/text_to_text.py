"""Text-to-text tasks: the model generates a target, or any label as text (Raffel et al. 2020)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llm.errors import UserError
from llm.evaluation.metrics import Estimate, text_metrics
from llm.finetune import labels
from llm.finetune.examples import Example, Examples
from llm.finetune.tasks.base import Encoded, FinetuneTask, Prediction, padded_len, warn_about_examples
from llm.finetune.tasks.heads import MultipleChoice, QuestionAnswering, Regression, SequenceClassification
from llm.inference.batching import pad_ids
from llm.tokenizer import prompts
from llm.types import Batch

_DEFAULT_TARGET_LEN = 256


class TextToText(FinetuneTask):
    """Its sequences are those that the engine makes of a prompt and its continuation."""

    generates = True

    @property
    def main_metric(self) -> str:
        return "bleu" if self.config.task == "seq2seq" else "rougeL"

    @property
    def max_len(self) -> int:
        """Also for question answering, whose windows are only for a head."""
        return self.seq_len or self.template.context

    @property
    def _decoder_only(self) -> bool:
        return self.template.model.family == "decoder"

    def _source(self, example: Example) -> str:
        return " ".join(filter(None, example.texts))

    def _target(self, example: Example) -> str:
        return example.label[0]

    def _prediction(self, example: Example, text: str) -> Prediction:
        return {"text": text}

    def _truncate(self, source: list[int], max_source_len: int) -> list[int]:
        if max_source_len < 1:
            raise UserError(f"A data.seq_len of {self.max_len} leaves no room for a text. Raise it.")
        return source[-max_source_len:] if self.template.truncates_start else source[:max_source_len]

    def _prompt(self, example: Example) -> str:
        prefix = prompts.fixed(self.config.prefix) if self.config.parse_prefix else self.config.prefix
        return prompts.join(prefix, self.field(self._source(example)))

    def _prompt_ids(self, text: str) -> list[int]:
        special = self.template.special
        return prompts.strip_frame(
            prompts.encode(self.template.tokenizer, text), special.opening, special.closing
        )

    def _source_and_target(self, example: Example) -> tuple[list[int], list[int]]:
        prompt = self._prompt(example)
        source = self._prompt_ids(prompt)
        target = ""
        if example.label is not None:
            # A decoder writes a line end first, so that its prompt needs no mark that users must know of.
            target = "\n" if self._decoder_only and self.config.task != "complete" else ""
            target += self._target(example)
        if self.config.task != "classify":  # a class's name is read back from the decoded text
            target = self.field(target)
        if self._decoder_only:  # some tokenizers would put a space before a text that stands alone
            joined = self._prompt_ids(prompts.join(prompt, target))
            if joined[: len(source)] == source:
                return source, joined[len(source) :]
        ids = prompts.encode(self.template.tokenizer, target)
        return source, prompts.strip_frame(ids, self.template.special.target_opening)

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
        special = self.template.special
        text_len = self.max_len - len(special.around(()))
        max_target_len = self.target_len or self.max_len
        sources, targets, truncated = [], [], []
        for index, example in enumerate(examples):
            source, target = self._source_and_target(example)
            target = [*special.target_opening, *target, *self._end(target)]  # one that is cut has no end
            if self._decoder_only:  # the last token is no input; a long target leaves its prompt a quarter
                reserved = max(1, min(len(source), text_len // 4))
                kept_target = target[: min(max_target_len, text_len + 1 - reserved)]
                kept_source = self._truncate(source, text_len + 1 - len(kept_target))
            else:
                kept_target = target[:max_target_len]
                kept_source = self._truncate(source, text_len)
            if len(kept_source) + len(kept_target) < len(source) + len(target):
                truncated.append(index)
            sources.append(special.around(kept_source) or [self.template.tokenizer.eos])
            targets.append(kept_target)
        limits = f"data.seq_len, {self.max_len} tokens"
        if max_target_len != self.max_len:
            limits += f", or data.target_len, {max_target_len}"
        warn_about_examples(examples, truncated, f"are cut to {limits}")

        if self._decoder_only:
            batch = self._decoder_batch(sources, targets)
        else:
            batch = self._encoder_decoder_batch(sources, targets, max_target_len)
        weights = {name: x.astype(np.float32) * examples.labelled for name, x in batch.weights.items()}
        return Encoded(batch._replace(weights=weights), np.arange(len(examples)))

    def _decoder_batch(self, sources: list[list[int]], targets: list[list[int]]) -> Batch:
        pairs = list(zip(sources, targets, strict=True))
        sequences = [prompt + target[:-1] for prompt, target in pairs]
        T = padded_len(sequences, self.max_len)
        tokens = self.template.tokens(sequences, T, is_target=True)
        if self.template.special.prefix:
            tokens = tokens._replace(ranks=pad_ids([[*[0] * len(p), *range(1, len(t))] for p, t in pairs], T))
        weights_NT = pad_ids([[0] * (len(p) - 1) + [1] * len(t) for p, t in pairs], T)
        return Batch(tokens, pad_ids([p[1:] + t for p, t in pairs], T), {"next_token": weights_NT})

    def _encoder_decoder_batch(
        self, sources: list[list[int]], targets: list[list[int]], max_target_len: int
    ) -> Batch:
        template, start = self.template, self.template.special.start
        T = padded_len(targets, max_target_len)
        assert start is not None
        tokens = template.tokens([[start, *target[:-1]] for target in targets], T, is_target=True)
        source = template.tokens(sources, padded_len(sources, self.max_len))
        return Batch(tokens, pad_ids(targets, T), {"target_token": tokens.segments}, source)

    @property
    def max_tokens(self) -> int:
        context = self.template.context
        wanted = self.target_len or min(_DEFAULT_TARGET_LEN, context // 2)
        if self._decoder_only:
            return min(wanted, context * 3 // 4)
        return min(wanted, context - len(self.template.special.target_opening) - 1)

    def prompts(self, examples: Examples) -> list[list[int]]:
        template = self.template
        longest = (
            min(self.max_len, template.context - self.max_tokens) if self._decoder_only else self.max_len
        )
        whole = [self._prompt_ids(self._prompt(example)) for example in examples]
        max_source_len = longest - len(template.special.around(()))
        truncated = (n for n, ids in enumerate(whole) if len(ids) > max_source_len)
        warn_about_examples(examples, truncated, f"have a prompt cut to {max_source_len} tokens")
        return [self._truncate(ids, max_source_len) for ids in whole]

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
        return text_metrics(("exact_match", "bleu", "rouge"), ours, true)


class _OneOrPair(TextToText):
    def _source(self, example: Example) -> str:
        if self.config.both_orders:
            raise UserError("finetune.both_orders needs a head; set finetune.text_to_text=false.")
        first, *rest = example.texts
        return f"sentence1: {first} sentence2: {rest[0]}" if rest else first


class TextToTextClassify(_OneOrPair, SequenceClassification):
    main_metric = SequenceClassification.main_metric
    metrics = SequenceClassification.metrics

    @property
    def max_tokens(self) -> int:
        longest_label = max(len(self.template.encode(f"\n{label}")) for label in self.config.labels)
        return min(super().max_tokens, longest_label + 2)

    def _target(self, example: Example) -> str:
        return self.config.labels[labels.LabelIndex(self.config.labels).index(example.label, example.where)]

    def _prediction(self, example: Example, text: str) -> Prediction:
        """A text that is no label is wrong. A label may have characters that the tokenizer cannot spell."""
        names, decode = self.config.labels, self.template.tokenizer.decode
        label = next((name for name in names if name.casefold() == text.casefold()), None)
        if text and not label:
            label = next((name for name in names if decode(self.template.encode(name)).strip() == text), None)
        return {"label": label, "text": text}


class TextToTextRegress(_OneOrPair, Regression):
    main_metric = Regression.main_metric
    metrics = Regression.metrics

    @property
    def max_tokens(self) -> int:
        return min(super().max_tokens, 24)

    def _target(self, example: Example) -> str:
        return np.format_float_positional(example.label, precision=2, fractional=False, trim="0")

    def _prediction(self, example: Example, text: str) -> Prediction:
        return {"score": labels.parse_number(text), "text": text}


class TextToTextChoice(TextToText, MultipleChoice):
    main_metric = MultipleChoice.main_metric
    metrics = MultipleChoice.metrics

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


class TextToTextSpan(TextToText, QuestionAnswering):
    main_metric = QuestionAnswering.main_metric
    metrics = QuestionAnswering.metrics

    @property
    def max_tokens(self) -> int:
        return min(super().max_tokens, self.config.max_answer + 2)

    def _source(self, example: Example) -> str:
        question, context = example.texts
        parts = [f"question: {question}", f"context: {context}"]
        return " ".join(parts[::-1] if self.template.truncates_start else parts)  # a cut spares the question

    def _target(self, example: Example) -> str:
        return example.label[0][0] if example.label else ""

    def _prediction(self, example: Example, text: str) -> Prediction:
        start = example.texts[1].find(text) if text else -1
        offsets = {"start": start, "end": start + len(text)} if start >= 0 else {"start": None, "end": None}
        return {"answer": text, **offsets}
