"""The prompt encoder and the detokenizer: from a prompt to ids, and from a model's ids to text. No JAX."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence

from llm.config.model import ModelConfig
from llm.errors import UserError
from llm.inference.batching import Ids
from llm.tokenizer import Tokenizer
from llm.tokenizer.huggingface import HuggingFace
from llm.tokenizer.template import find_special

_MASKS = ("<mask>", "[MASK]")
_SENTINEL = re.compile(r"<extra_id_\d+>")
_MODE_TAGS = ("[NLU]", "[NLG]", "[S2S]")
_CONTEXT_IDS = 8  # ids that usually decide how the text after them is spaced
_WORD = re.compile(r"[^\s\ufffd]")


def sentinels(tokenizer: Tokenizer, config: ModelConfig) -> dict[str, int]:
    """The sentinel tokens, such as `<extra_id_0>`, which an encoder-decoder reads and writes by name."""
    special = tokenizer.special_tokens if len(config.stacks) == 2 else {}
    return {piece: i for piece, i in special.items() if _SENTINEL.fullmatch(piece)}


class PromptEncoder:
    """Tokenizes prompts. Marks (masks, sentinels and UL2's mode tags) are always read as tokens."""

    def __init__(self, tokenizer: Tokenizer, config: ModelConfig) -> None:
        self._tokenizer, self._config = tokenizer, config

    @functools.cached_property
    def mask(self) -> int | None:
        return self._tokenizer.roles.get("mask", find_special(self._tokenizer, "<mask>"))

    @functools.cached_property
    def _marks(self) -> dict[str, int]:
        """Only an encoder's input has any."""
        if not self._config.encoder:
            return {}
        special = self._tokenizer.special_tokens
        marks = sentinels(self._tokenizer, self._config)
        marks |= {tag: special[tag] for tag in _MODE_TAGS if tag in special and self._config.decoder}
        if self.mask is not None:
            marks |= dict.fromkeys((*_MASKS, self._names[self.mask]), self.mask)
        return marks

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {i: piece for piece, i in self._tokenizer.special_tokens.items()}

    def parts(self, text: str) -> list[str]:
        """Text and marks in turn. A mark takes the space before it, which belongs to the word it hides."""
        return re.split(f" ?({'|'.join(map(re.escape, self._marks))})", text) if self._marks else [text]

    def plain(self, text: str) -> list[int]:
        """Encodes all of it as text, even a mark."""
        return self.checked(self._tokenizer.encode(_check_unicode(text)).tolist())

    def encode(self, text: str, parse: bool) -> list[int]:
        """With `parse`, every special token that the text spells is that token. Without, only the marks."""
        tokenizer = self._tokenizer
        parts = self.parts(_check_unicode(text))
        read = tokenizer.parse if parse else tokenizer.encode
        marks = [self._marks[part] for part in parts[1::2]]
        if parse and marks and isinstance(tokenizer, HuggingFace):
            # Its file says which white space a mark strips, and which it puts back.
            named = [self._names[self._marks[part]] if n % 2 else part for n, part in enumerate(parts)]
            ids = read("".join(named)).tolist()
            known = set(self._marks.values())
            if [i for i in ids if i in known] == marks:
                return self.checked(ids)
        ids = read(parts[0]).tolist()
        for mark, part in zip(marks, parts[2::2], strict=True):
            ids += [mark, *read(part).tolist()]
        return self.checked(ids)

    def checked(self, ids: list[int]) -> list[int]:
        """Refuses an id past the model's vocabulary, as a tokenizer may have been given more tokens."""
        largest = max(ids, default=0)
        if largest >= (self._config.vocab_size or 0):
            raise UserError(
                f"The model has no embedding for the token {self._tokenizer.vocabulary()[largest]!r} "
                f"(id {largest}). Leave it out, or grow the vocabulary by training with init_from."
            )
        return ids


def _check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("The text is not valid Unicode; give it in UTF-8.") from None
    return text


class Detokenizer:
    """Decodes generated ids. It leaves out special tokens, except those in `shown`."""

    def __init__(self, tokenizer: Tokenizer, shown: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._shown = {tokenizer.special_tokens[name]: name for name in shown}

    def for_stops(self, stops: Sequence[str]) -> "Detokenizer":
        """A detokenizer that also shows the special tokens in these stop strings, so that they can match."""
        spelled = [name for stop in stops for name in self._tokenizer.special_pattern.findall(stop)]
        return Detokenizer(self._tokenizer, [*self._shown.values(), *spelled]) if spelled else self

    def added_text(self, before: Ids, ids: Ids) -> str:
        """The text that `ids` add to `before`. Decoded alone, they can lose their leading space."""
        count = _CONTEXT_IDS
        # Spaces, stray bytes and special tokens may decode to nothing, as if the text had not begun.
        while not _WORD.search(start := self._text(before[-count:])) and count < len(before):
            count *= 2
        whole = self._text([*before[-count:], *ids])
        # `start` may end in the first bytes of a character that `ids` complete.
        return whole[len(start if whole.startswith(start) else start.rstrip("\ufffd")) :]

    def _text(self, ids: Ids) -> str:
        tokenizer = self._tokenizer
        text = ""
        known = (i for i in ids if i < tokenizer.vocab_size)  # a table may have spare rows
        for shown, run in itertools.groupby(known, self._shown.__contains__):
            if shown:
                text += "".join(self._shown[i] for i in run)
            elif text:
                word = tokenizer.encode("a").tolist()
                text += tokenizer.decode([*word, *run]).removeprefix(tokenizer.decode(word))
            else:
                text = tokenizer.decode(list(run))
        return text
