"""An encoder's guesses for the masks in a text."""

import heapq
import math
from collections.abc import Sequence

from llm.errors import UserError
from llm.inference.engine import Engine, Question, Row
from llm.inference.hypotheses import Step
from llm.inference.sampling import Completion, Sampling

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


def fill(engine: Engine, texts: Sequence[str], sampling: Sampling, parse: bool) -> list[Completion]:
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
