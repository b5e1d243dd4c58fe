"""Tokenizers: SentencePiece, Hugging Face's `tokenizer.json`, or bytes. This module opens them."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llm import hub, storage
from llm.errors import UserError
from llm.tokenizer import folders
from llm.tokenizer.base import Bytes, Tokenizer
from llm.tokenizer.huggingface import HuggingFace
from llm.tokenizer.sentencepiece import SentencePiece

__all__ = ["Tokenizer", "find_recorded", "find_tokenizer", "load_stored", "load_tokenizer"]

HOW_TO_GET_ONE = (
    "transformers writes a tokenizer.json with AutoTokenizer.from_pretrained(...).save_pretrained(...)."
)
_FILES = (*hub.TOKENIZER_FILES, hub.CONFIG)
# transformers knows this one by its name: it has no model beside it, and names a wrong class.
_CONFIGS = {"hf:allenai/dolma2-tokenizer": {"model_type": "olmo2"}}


def load_tokenizer(name: str) -> Tokenizer:
    """Opens `bytes`, `hf:NAME`, a model's folder, a `tokenizer.json` or a SentencePiece model."""
    if name == "bytes":
        return Bytes()
    path = hub.fetch(name, _FILES) if name.startswith(hub.PREFIX) else _local(name)
    if path.name == HuggingFace.stored_name and path.is_file():
        path = path.parent
    if not path.is_dir():
        return _from_file(path, name)
    tokenizer = find_tokenizer(path, _CONFIGS.get(name.partition("@")[0]))
    if tokenizer is None:
        raise UserError(f"{name} holds no tokenizer that we can read. {HOW_TO_GET_ONE}")
    return tokenizer


def find_tokenizer(folder: Path, config: Mapping[str, Any] | None = None) -> Tokenizer | None:
    """The tokenizer of a folder, with all its settings. `config` stands for the model's `config.json`."""
    if found := folders.load(folder, config):
        return found
    path = folder / SentencePiece.stored_name
    return SentencePiece.from_file(path) if path.is_file() else None


def find_recorded(folder: Path, fingerprint: str) -> Tokenizer | None:
    """The folder's `tokenizer.json` or `tokenizer.model` as it is, if that has a run's `fingerprint`."""
    for name in (HuggingFace.stored_name, SentencePiece.stored_name):
        if (folder / name).is_file():
            with contextlib.suppress(UserError):
                tokenizer = load_stored(folder, name)
                return tokenizer if tokenizer.fingerprint == fingerprint else None
    return None


def load_stored(folder: Path, name: str) -> Tokenizer:
    """Opens what `Tokenizer.save(folder)` stored, given its `stored_name`."""
    if name == "bytes":
        return Bytes()
    path = str(folder / Path(name).name)
    return _from_file(_local(path), path)


def _local(name: str) -> Path:
    """A local path for a file or folder. One in object storage is copied."""
    path = storage.resolve(name)
    if not storage.is_remote(path) or storage.sizes(path):
        return storage.local_folder(path, _FILES)
    beside = _FILES if path.name == HuggingFace.stored_name else (path.name, hub.TOKENIZER_CONFIG)
    return storage.local_folder(path.parent, beside) / path.name


def _from_file(path: Path, name: str) -> Tokenizer:
    if not path.is_file():
        raise UserError(
            f"There is no tokenizer file at {name}. Give a SentencePiece model (`llm tokenizer train` "
            "makes one), a tokenizer.json, a model's folder, hf:NAME or bytes."
        )
    return HuggingFace.from_file(path) if path.suffix.lower() == ".json" else SentencePiece.from_file(path)
