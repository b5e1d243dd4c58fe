"""An encoder's guesses for the masks in a text.

A trained model that takes and gives text.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from llm.errors import UserError
from llm.inference.decode import Hypothesis, Step
from llm.inference.engine import Engine, Progress, Question, Row
from llm.inference.sampling import Completion, Sampling, Score
from llm.tokenizer.prompts import unframed

_DECODING = (
    "max_tokens",
    "top_k",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "stop",
    "best_of",
    "beams",
)

SpecialTokens = Literal["parse", "text"]


def fill_masks(engine: Engine, texts: Sequence[str], sampling: Sampling, parse: bool) -> list[Completion]:
    """The `n` likeliest fillings of each text. A mask is one token, guessed without the others' guesses."""
    sampling.refuse(
        _DECODING + ("temperature",) * (sampling.temperature > 0),
        "has no meaning for an encoder, which fills masks with the likeliest tokens",
    )
    questions = [_question(engine, text, parse) for text in texts]
    answers = dict(engine.ask(questions, max(sampling.n, sampling.logprobs or 0)))
    return [
        _completion(engine, text, questions[number], steps, sampling)
        for number, text in enumerate(texts)
        for steps in _likeliest(answers[number], sampling)
    ]


def _question(engine: Engine, text: str, parse: bool) -> Question:
    ids, mask = engine.template.around(engine.encode_prompt(text, parse)), engine.prompt_encoder.mask
    if not (places := [place for place, i in enumerate(ids) if i == mask]):
        raise UserError(
            f"An encoder fills masks, and the prompt {text[:60]!r} has none. Write [MASK] or <mask> in it."
        )
    if len(places) != len(engine.prompt_encoder.parts(text)) // 2:
        raise UserError(f"The prompt {text[:60]!r} has a mask in another spelling. Write [MASK] or <mask>.")
    if len(ids) > engine.context:
        raise UserError(
            f"The prompt's {len(ids)} tokens do not fit the model's context of {engine.context}. "
            "Shorten the prompt."
        )
    ranks = tuple(int(i == mask) for i in ids) if engine.config.last.query_stream else None
    return Question(Row(tuple(ids), (), ranks), places, [0] * len(places))


def _likeliest(masks: list[Step], sampling: Sampling) -> list[list[Step]]:
    best: list[list[Step]] = [[]]
    for mask in masks:
        shown = mask.alternatives[: sampling.logprobs or 0]
        longer = ([*steps, Step(*guess, shown)] for steps in best for guess in mask.alternatives)
        best = heapq.nlargest(sampling.n, longer, key=_total)
    return best


def _total(steps: list[Step]) -> float:
    return math.fsum(step.log_probability for step in steps)


def _completion(
    engine: Engine, text: str, question: Question, steps: list[Step], sampling: Sampling
) -> Completion:
    ids, parts, tokens = list(question.row.ids), engine.prompt_encoder.parts(text), []
    for place, step in zip(question.places, steps, strict=True):
        ids[place] = step.id
        tokens.append(step.token(lambda i: engine.detokenizer.after(ids[:place], [i])))  # noqa: B023
    parts[1::2] = [token.text for token in tokens]
    return Completion(
        "".join(parts[1::2]).strip(),
        [step.id for step in steps],
        log_probability=_total(steps),
        tokens=None if sampling.logprobs is None else tuple(tokens),
        filled="".join(parts),
    )


class LanguageModel:
    """Made by `llm.load_model`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def generate(
        self,
        prompts: str | Sequence[str],
        *,
        on_text: Callable[[str], None] | None = None,
        special_tokens: SpecialTokens = "parse",
        **options: Any,
    ) -> list[Completion]:
        """`n` completions for each prompt, in order. `on_text` gets a single completion's text as it comes.

        A special token in a prompt is that token, unless `special_tokens` is "text".
        The options are max_tokens, temperature, top_k, top_p, frequency_penalty, presence_penalty, stop, n,
        best_of, logprobs, seed, beams and length_penalty.
        """
        return complete(self._engine, _listed(prompts), Sampling(**options), _parses(special_tokens), on_text)

    def score(
        self, texts: str | Sequence[str], *, context: str = "", special_tokens: SpecialTokens = "parse"
    ) -> list[Score]:
        """The likelihood of each text after `context`, or as the start of a document."""
        engine = self._engine
        if not engine.config.decoder:
            raise UserError("An encoder gives a text no likelihood. Its `generate` fills masks.")
        parse, template = _parses(special_tokens), engine.template
        prompt = engine.encode_prompt(context, parse)
        opening = template.target_opening
        if not (engine.config.encoder or prompt):
            opening = template.opening or (engine.tokenizer.eos,)
        continuations = [engine.prompt_encoder.encode(text, parse) for text in _listed(texts)]
        return engine.score([(prompt, unframed(ids, opening)) for ids in continuations])


def complete(
    engine: Engine,
    texts: Sequence[str],
    sampling: Sampling,
    parse: bool,
    on_text: Callable[[str], None] | None = None,
    progress: Progress = None,
) -> list[Completion]:
    if on_text and not (len(texts) == sampling.candidates == 1 and engine.config.decoder):
        raise UserError("Only one completion of one prompt can stream: no n, best_of, beams or masks.")
    if not engine.config.decoder:
        return fill_masks(engine, texts, sampling, parse)
    ids = [engine.encode_prompt(text, parse) for text in texts]
    return engine.generate(ids, sampling, progress, _streaming(on_text) if on_text else None)


def _parses(special_tokens: str) -> bool:
    if special_tokens not in ("parse", "text"):
        raise UserError(f"special_tokens must be 'parse' or 'text', not {special_tokens!r}.")
    return special_tokens == "parse"


def _listed(texts: str | Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _streaming(on_text: Callable[[str], None]) -> Callable[[Hypothesis], None]:
    sent = 0

    def watch(hypothesis: Hypothesis) -> None:
        nonlocal sent
        if new := hypothesis.settled()[sent:]:
            sent += len(new)
            on_text(new)

    return watch
