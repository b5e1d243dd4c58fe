"""Files that hold token ids: Megatron's pairs, llm.c's files, and flat ones such as nanoGPT's."""

import collections
import itertools
import logging
import re
import struct
from collections.abc import Sequence

import numpy as np

from llm.errors import UserError
from llm.readers.base import Input
from llm.readers.sources import Source
from llm.readers.tokens_file import HEAD, TokenFile
from llm.readers.tokens_megatron import Index
from llm.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TYPES = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", ""))

# By magic number and version: the ids' type, whose tokenizer llm.c uses, and that one's separator.
_LLMC = {(20240520, 1): ("<u2", "GPT-2", 50256), (20240801, 7): ("<u4", "Llama 3", 128000)}
_LLMC_HEADER = 1024
_OTHER_FILES = {
    b"PK\3\4": "a zip archive, such as a PyTorch model",
    b"\x80\x02\x8a\x0a": "a PyTorch model",
    b"\x93NUMPY": "a NumPy .npy file",
}
_MEGATRON_NAME = re.compile(r"_(document|sentence)\.bin$", re.IGNORECASE)
_SAMPLE = 1 << 16  # bytes that decide the type
_EVIDENCE = 16  # ids that must fit a wide type to rule out the narrower ones
_PROBE = 4096  # tokens encoded again
_WORD = 16  # tokens that a first word is taken to have at most
_CHANGED = 0.01  # the share of those that may differ


def open_files(
    sources: Sequence[Source], tokenizer: Tokenizer, token_type: str | None = None, trust: bool = False
) -> list[Input]:
    """Opens .bin and .idx files, a pair only once. `token_type` is for files that do not state theirs.

    With `trust`, ids that the tokenizer would not give for their text are accepted.
    """
    if token_type is not None and token_type.lower() not in TYPES:
        raise UserError(f"--token-type {token_type} is not one of {', '.join(TYPES)}.")
    given = np.dtype(token_type.lower()).newbyteorder("<") if token_type else None
    # Corpora have no start-of-text ids. llm.c's Llama 3 files have nothing else between documents.
    special = tokenizer.special_tokens
    starts = {
        special.get("<|begin_of_text|>", tokenizer.eos),
        *(set(tokenizer.opening) & {*special.values()}),
    }
    separators = tuple(sorted({tokenizer.eos, *starts}))

    files: dict[str, TokenFile] = {}
    for source in sources:
        if source.compression:
            raise UserError(f"{source.name} is compressed, and token files cannot be. Unpack it first.")
        if source.pipe:
            raise UserError(f"{source.name} is a pipe, and token files cannot be. Save it first.")
        tokens = source if source.suffix != ".idx" else _beside(source, ".bin")
        if tokens is None:
            raise UserError(f"{source.name} has no .bin of the same name beside it, which holds the tokens.")
        if tokens.name in files:
            continue
        if found := source if source.suffix == ".idx" else _beside(source, ".idx"):
            index = Index.open(found, tokens)
            files[tokens.name] = TokenFile(tokens, tokenizer, separators, index.type, index=index)
        else:
            head = tokens.read(0, _SAMPLE)
            files[tokens.name] = _llmc(tokens, head, tokenizer, separators) or TokenFile(
                tokens, tokenizer, separators, _flat_type(tokens, head, tokenizer, given)
            )
    if not trust:
        _check_tokenizer(list(files.values()))
    return list(files.values())


def _beside(source: Source, suffix: str) -> Source | None:
    """The other file of a Megatron pair."""
    bare = source.bare_path
    stem, query = bare[: -len(suffix)], source.path[len(bare) :]
    return source.beside(stem + suffix + query) or source.beside(stem + suffix.upper() + query)


def _llmc(source: Source, head: bytes, tokenizer: Tokenizer, separators: tuple[int, ...]) -> TokenFile | None:
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if (magic, version) not in _LLMC:
        if magic // 10_000 == 2024 and not any(head[_LLMC_HEADER // 2 : _LLMC_HEADER]):
            raise UserError(
                f"{source.name} is llm.c's (magic {magic}, version {version}), but holds a model, a "
                "tokenizer or test questions, or is too new. Leave it out."
            )
        return None
    code, model, separator = _LLMC[magic, version]
    file = TokenFile(source, tokenizer, separators, np.dtype(code), _LLMC_HEADER)
    if file.size != count * file.type.itemsize:
        raise UserError(
            f"{source.name} has {source.size:,} bytes, where its header's {count:,} tokens call for "
            f"{_LLMC_HEADER + count * file.type.itemsize:,}. Copy it again."
        )
    # Forks of llm.c keep its header for other tokenizers, so the header alone proves nothing.
    ids = file.head()
    if separator not in separators and separator in (ids[:1] if np.isin(separators, ids).any() else ids):
        raise UserError(
            f"{source.name} has {model}'s id {separator} before its documents, and the tokenizer does not "
            f"use that id to separate them. Give {model}'s as --tokenizer."
        )
    return file


def _flat_type(source: Source, head: bytes, tokenizer: Tokenizer, given: np.dtype | None) -> np.dtype:
    """Ids fit a wider type than their own only if every other one is next to zero, and text is not so."""
    for magic, what in _OTHER_FILES.items():
        if head.startswith(magic):
            raise UserError(f"{source.name} is {what}, not a file of tokens. Leave it out.")
    if given is None and _MEGATRON_NAME.search(source.path):
        raise UserError(
            f"{source.name} is named like a Megatron file, but has no .idx beside it. Copy that too; "
            "or give --token-type, to cut the documents at end-of-text ids alone."
        )
    limit, fitting = tokenizer.vocab_size, []
    for width in (8, 4, 2):
        ids = np.frombuffer(head, f"<u{width}", len(head) // width)
        if limit <= 1 << 8 * width and ids.max(initial=0) < limit:
            fitting.append((ids.dtype, np.count_nonzero(ids) >= _EVIDENCE))
    widest, sure = fitting[0] if fitting else (None, False)
    if given and widest and sure and widest.itemsize > given.itemsize:
        raise UserError(
            f"{source.name} holds {widest.name} ids: read as {given.name}, they are padded with zeros. "
            f"Give --token-type {widest.name}."
        )
    if given is None and head:
        if widest is None:
            raise UserError(
                f"{source.name} holds no uint16 or uint32 ids of this tokenizer, which has {limit:,}. "
                "If it is a file of tokens, give the --tokenizer that made it, and its --token-type."
            )
        # Text, or ids of one byte, can fit too, but lacks the low bytes that small ids have.
        if not (sure and re.search(rb"[\0-\x08]", head)):
            raise UserError(
                f"{source.name} does not show the type of its ids. If it is a file of tokens, give "
                "--token-type; nanoGPT's are uint16."
            )
    chosen = given or widest or np.dtype("<u4")
    if source.size % chosen.itemsize:
        raise UserError(
            f"{source.name} has {source.size:,} bytes, which is no whole number of {chosen.name} ids. "
            "Copy it again, or give the right --token-type."
        )
    return chosen


def _check_tokenizer(files: Sequence[TokenFile]) -> None:
    """A wrong tokenizer can have the right range."""
    unbroken = []
    for file in files:
        ids = file.head()
        if (share := _changed_share(file, ids[:_PROBE])) > _CHANGED:
            raise UserError(
                f"{file.name}: {share:.0%} of its first ids change when their text is encoded again, so "
                "another tokenizer made it. Give that one as --tokenizer. If this one made it, with BPE "
                "dropout or from pieces of words, add --trust-tokenizer."
            )
        if not file.index and len(ids) == HEAD and not np.isin(file.separators, ids).any():
            unbroken.append(file)
    if unbroken:  # no sign of a wrong tokenizer: nanoGPT's Shakespeare is one text
        log.warning(
            f"{unbroken[0].name}: its first {HEAD:,} tokens have no end-of-text id "
            f"({unbroken[0].tokenizer.eos}), and are one document."
        )


def _changed_share(file: TokenFile, ids: np.ndarray) -> float:
    """The share of the file's first `ids` that a round trip through text does not give back."""
    tokenizer = file.tokenizer
    special = np.isin(ids, [*tokenizer.special_tokens.values()]).nonzero()[0]
    ends = itertools.accumulate(file.index.lengths.read(0, len(ids)) if file.index else [])
    seen = changed = 0
    for run in np.split(ids, sorted({*special, *(special + 1), *ends})):
        if inner := run[_first_word(run[:_WORD].tolist(), tokenizer) : -1].tolist():
            again = tokenizer.encode(tokenizer.decode(run.tolist())).tolist()
            seen += len(inner)
            changed += (collections.Counter(inner) - collections.Counter(again)).total()
    return changed / max(seen, _PROBE // 4)


def _first_word(ids: list[int], tokenizer: Tokenizer) -> int:
    """Its length. A run may start inside a word, as after <unk>, and that part alone has other pieces."""
    return next((n for n in range(1, len(ids)) if " " in tokenizer.decode(ids[: n + 1]).lstrip()), len(ids))
