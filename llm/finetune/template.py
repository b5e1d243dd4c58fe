"""How a model reads one text or two for a task: its special tokens and token types, and rows as a batch."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from llm.config.finetune import FinetuneConfig
from llm.config.model import UNLIMITED, HeadConfig, ModelConfig
from llm.config.objective import ObjectiveConfig
from llm.data.noise import Vocabulary
from llm.errors import UserError
from llm.tokenizer import Tokenizer
from llm.tokenizer.base import Frame
from llm.tokenizer.template import TokenTemplate, extended, extract_frame, marks
from llm.types import Batch, Tokens

Ids = Sequence[int]


class Row(NamedTuple):
    ids: list[int]
    types: list[int]
    starts: tuple[int, ...]
    """Where each text is."""
    cut: bool


@dataclasses.dataclass(frozen=True)
class Template:
    tokenizer: Tokenizer
    """The model's, or one that has the extract layout's tokens too."""
    model: ModelConfig
    special: TokenTemplate
    layout: Literal["own", "extract", "text"]
    """For a head: with the model's own special tokens, or with start, delimiter and extract. Or no head."""
    frame: Frame
    skipped: int | None = None
    """The id that transformers takes for padding, when it looks for a decoder's last token."""
    keeps_end: bool = False
    """A source that is too long loses its start, as in pretraining."""

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        model: ModelConfig,
        special: TokenTemplate,
        config: FinetuneConfig,
        objective: ObjectiveConfig | None = None,
        origin: Mapping[str, Any] | None = None,
        head: HeadConfig | None = None,
    ) -> Self:
        """`objective` is the pretraining's; `origin` an imported model's config; `head` any that it has."""
        family, task = model.family, config.task
        writes = config.text_to_text
        if writes is None:
            writes = family == "encoder-decoder" and head is None and task != "tag"
        if writes or task in ("seq2seq", "complete"):
            if family == "encoder":
                fix = "Leave finetune.text_to_text unset" if writes else "Start from a model with a decoder"
                raise UserError(f"An encoder cannot write text. {fix}.")
            keeps_end = family == "decoder" or bool(objective and objective.truncate_source == "start")
            return cls(tokenizer, model, special, "text", special.frame, None, keeps_end)
        if config.prefix:
            raise UserError("finetune.prefix is for a model that writes its answer, and this one has a head.")
        if family == "encoder-decoder" and task == "tag":
            raise UserError("An encoder-decoder cannot tag words. Start from an encoder or a decoder.")
        if family != "decoder":
            return cls(tokenizer, model, special, "own", special.frame)
        frame = extract_frame(tokenizer)
        if origin is not None and frame != tokenizer.frame:
            frame = None  # an import's tokens only seem spare, and its export would not frame with them
        if frame is None and origin is not None and head:
            return cls(tokenizer, model, special, "own", special.frame, origin.get("pad_token_id"))
        if frame is None:
            tokenizer = extended(tokenizer, special.opening[0] if len(special.opening) == 1 else None)
            frame = tokenizer.frame
        assert frame
        return cls(tokenizer, model, special, "extract", frame)

    @property
    def added_tokens(self) -> int:
        """How many rows the model's tables must grow by."""
        grown = self.tokenizer.vocab_size - (self.model.vocab_size or self.tokenizer.vocab_size)
        return max(grown, 0) if self.layout == "extract" else 0

    @property
    def marks(self) -> tuple[int, ...]:
        """The ids of start, delimiter and extract."""
        return marks(self.tokenizer) if self.layout == "extract" else ()

    @property
    def place(self) -> Literal["first", "last"]:
        """The token that stands for the whole input."""
        return "first" if self.model.family == "encoder" and self.frame.single[0][0] != "A" else "last"

    @property
    def limit(self) -> int:
        return self.model.max_positions or UNLIMITED

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).tolist()

    def room(self, length: int, texts: int) -> int:
        """For text, in a row of that length."""
        special = len(self.frame[texts - 1]) - texts
        if length < special + texts:
            raise UserError(f"A data.seq_len of {length} leaves no room beside {special} special tokens.")
        return length - special

    def row(self, texts: Sequence[Ids], length: int) -> Row:
        """Texts that are too long lose their ends, the longer one first."""
        kept = _longest_first([len(text) for text in texts], self.room(length, len(texts)))
        ids, types, starts = list[int](), list[int](), [0] * len(texts)
        for part, kind in self.frame[len(texts) - 1]:
            if isinstance(part, str):
                starts[n := "AB".index(part)] = len(ids)
                ids += texts[n][: kept[n]]
            else:
                ids.append(part)
            types += [kind] * (len(ids) - len(types))
        return Row(ids, types, tuple(starts), sum(kept) < sum(map(len, texts)))

    def read_at(self, row: Row) -> int:
        if self.place == "first":
            return 0
        places = range(len(row.ids) - 1, 0, -1)
        if self.model.family == "encoder-decoder":  # a language's tag may follow
            return next((n for n in places if row.ids[n] == self.tokenizer.eos), 0)
        return next((n for n in places if row.ids[n] != self.skipped), 0)

    def tokens(self, rows: Sequence[Ids], length: int, side: int) -> Tokens:
        """Padded on the right. `side` is 0 for an input, and 1 for what a decoder writes after it."""
        real_NT = np.arange(length) < np.array([len(row) for row in rows])[:, None]
        return Tokens(
            padded(rows, length, Vocabulary(self.tokenizer).filler),
            np.tile(np.arange(length, dtype=np.int32), (len(rows), 1)),
            real_NT.astype(np.int32),
            self.special.types and np.full(real_NT.shape, self.special.types[side], np.int32),
        )

    def batch(self, rows: Sequence[Row], length: int) -> Batch:
        """What the model under a head reads. The task fills in the rest."""
        tokens, stack = self.tokens([row.ids for row in rows], length, 0), self.model.last
        if self.model.family == "encoder-decoder":
            # As transformers' heads: the decoder is fed the input, shifted.
            assert self.special.start is not None
            shifted = self.tokens([[self.special.start, *row.ids[:-1]] for row in rows], length, 1)
            return Batch(shifted, None, {}, tokens)
        if tokens.types is None and (stack.token_types > 1 or stack.relative_types):
            tokens = tokens._replace(types=padded([row.types for row in rows], length))
        if self.layout != "extract":
            return Batch(tokens, None, {})
        weights_NT = padded([[1] * (len(row.ids) - 1) for row in rows], length).astype(np.float32)
        following_NT = padded([row.ids[1:] for row in rows], length)
        return Batch(tokens, None, {"next_token": weights_NT}, extras={"next_ids": following_NT})


def padded(rows: Sequence[Ids], length: int, filler: int = 0) -> np.ndarray:
    array = np.full((len(rows), length), filler, np.int32)
    for into, row in zip(array, rows, strict=True):
        into[: len(row)] = row
    return array


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """As the tokenizers library: if both must be cut, the longer or else the second gets the odd token."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
