"""SentencePiece models."""

import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import sentencepiece

from llm.errors import UserError
from llm.tokenizer.base import PLACEHOLDERS, Tokenizer

SPACE = "\u2581"  # how SentencePiece spells a space, and so a character that it reads as one
# Unicode's White_Space, which is what a token with `lstrip` takes in a tokenizer.json.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


class SentencePiece(Tokenizer):
    stored_name = "tokenizer.model"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size = processor.get_piece_size()
        self.eos = processor.eos_id()
        # A literal U+2581 survives as its three bytes, in models that keep whitespace as it is.
        escape = [processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE.encode()]
        verbatim = processor.normalize("a  b") == f"a{SPACE}{SPACE}b"
        self._escape = escape if verbatim and all(processor.is_byte(i) for i in escape) else None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Any model. `from_file` also asks for an EOS."""
        try:
            return cls(path.read_bytes())
        except (RuntimeError, ValueError):
            raise UserError(
                f"{path} is not a SentencePiece model. A Hugging Face tokenizer's name must end in .json."
            ) from None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        tokenizer = cls.read(path)
        if tokenizer.eos < 0:
            raise UserError(f"{path} has no end-of-text token, which separates documents; train it with one.")
        return tokenizer

    def _encode(self, text: str) -> list[int]:
        if self._escape is None:
            return self._processor.encode(text)
        first, *rest = text.split(SPACE)
        ids = self._processor.encode(first)
        for part in rest:
            ids += self._escape + self._processor.encode(part)
        return ids

    def encode_piece(self, piece: str) -> np.ndarray:
        return super().encode_piece(piece) if SPACE in piece else self._processor.encode_as_numpy(piece)

    def _before(self, token: str, text: str) -> str:
        return text.rstrip(_WHITE_SPACE) if token.startswith(PLACEHOLDERS) else text

    def __reduce__(self) -> tuple[type[Self], tuple[bytes]]:
        return type(self), (self._model,)

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode(list(ids))

    def vocabulary(self) -> list[str]:
        return self._processor.id_to_piece(list(range(self.vocab_size)))

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        is_control, is_unknown = self._processor.is_control, self._processor.is_unknown
        return {piece: i for i, piece in enumerate(self.vocabulary()) if is_control(i) or is_unknown(i)}

    @property
    def roles(self) -> dict[str, int]:
        own = {role: getattr(self._processor, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
        return {role: i for role, i in (super().roles | own).items() if i >= 0}

    @property
    def opening(self) -> list[int]:
        return [bos] if (bos := self._processor.bos_id()) >= 0 else []

    @property
    def serialised(self) -> bytes:
        return self._model

    def save(self, folder: Path) -> None:
        (folder / self.stored_name).write_bytes(self._model)


def parse_proto(model: bytes) -> Any:
    """The file's protocol buffer."""
    return importlib.import_module("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(model)
