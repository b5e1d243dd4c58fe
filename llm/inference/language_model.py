"""A trained model that takes and gives text."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from llm.errors import UserError
from llm.inference.engine import Engine, Progress
from llm.inference.filling import fill
from llm.inference.hypotheses import Hypothesis
from llm.inference.sampling import Completion, Sampling, Score
from llm.tokenizer.prompts import unframed

SpecialTokens = Literal["parse", "text"]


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
        return fill(engine, texts, sampling, parse)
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
