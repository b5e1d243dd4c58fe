"""The special tokens and token types around one text or two, as a `tokenizer.json` has them.

Which characters of a text each of its tokens stands for.

tokenizers 1.0 gives no offsets, so for every kind of tokenizer the tokens' spelling is aligned with the text.

What every tokenizer offers, and the one that needs no vocabulary.
"""

import abc
import difflib
import functools
import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Layout = tuple[tuple[int | str, int], ...]
"""Each part is an id, or "A" or "B" for a text, and has a token type."""


# For one text and for two. A number after a colon is the type.
_FRAMES = {
    "plain": ("A eos", "A eos B eos"),
    "bos": ("bos A eos", "bos A eos eos B eos"),
    "masked": ("cls A sep", "cls A sep B:1 sep:1"),
    "permutation": ("A sep cls:2", "A sep B:1 sep:1 cls:2"),
    "extract": ("start A extract", "start A delimiter B extract"),
}

_WINDOW = 120  # letters in which to look for where two spellings meet again

# The special tokens of our own tokenizers, for all three families. Their order fixes their ids.
PAD, UNK, BOS, EOS = "<pad>", "<unk>", "<s>", "</s>"
CONTROL = ("<mask>", "<cls>", "<sep>", "[NLU]", "[NLG]", "[S2S]", *(f"<extra_id_{n}>" for n in range(100)))
ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
PLACEHOLDERS = ("<mask>", "<extra_id_")  # how the tokens that stand for hidden words begin

# Part of the stored formats: changing a probe changes every fingerprint.
_PROBES = (
    "The quick brown fox doesn't jump over 1,234.50 lazy dogs!",
    "  def f(x):\n\treturn x ** 2   # trailing \r\n\n",
    "Ünïcödé ﬁ Ａ e\u0301 Привет 你好，世界 اردو 🙂 \u2581",
    "<s> </s> <|endoftext|> [SEP] <mask>",
)

_PIECE = 1 << 16  # characters encoded at once; libraries need tens of bytes for each
_LONGEST = 16  # pieces' worth of text, after which it is cut even without a space
_CONTEXT = 256  # characters on each side of a cut that must encode the same with and without it
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_CUT = re.compile(r"(?<=\S)\s")


class Frame(NamedTuple):
    single: Layout
    pair: Layout


def named_frame(name: str, roles: Mapping[str, int], typed: bool = True) -> Frame:
    def layout(text: str) -> Layout:
        parts = (part.partition(":") for part in text.split())
        return tuple((n if n.isupper() else roles[n], int(kind or 0) * typed) for n, _, kind in parts)

    return Frame(*map(layout, _FRAMES[name]))


def untyped_frame(single: Sequence[int | str], pair: Sequence[int | str]) -> Frame:
    return Frame(*(tuple((part, 0) for part in layout) for layout in (single, pair)))


def read_frames(processor: dict[str, Any] | None) -> Frame | None:
    """None if this post-processor frames nothing."""
    match processor:
        case {"type": "Sequence", "processors": inner}:
            return next(filter(None, map(read_frames, inner)), None)
        case {"type": "BertProcessing", "cls": [_, cls], "sep": [_, sep]}:
            return named_frame("masked", {"cls": cls, "sep": sep})
        case {"type": "RobertaProcessing", "cls": [_, cls], "sep": [_, sep]}:
            return named_frame("bos", {"bos": cls, "eos": sep})
        case {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}:

            def layout(items: list[dict[str, Any]]) -> Layout:
                return tuple(
                    (part, item["type_id"])
                    for each in items
                    for kind, item in each.items()
                    for part in ([item["id"]] if kind == "Sequence" else special[item["id"]]["ids"])
                )

            return Frame(layout(single), layout(pair))
    return None


def write_frames(frame: Frame, pieces: Sequence[str]) -> dict[str, Any]:
    """As a post-processor."""

    def item(part: int | str, kind: int) -> dict[str, Any]:
        if isinstance(part, str):
            return {"Sequence": {"id": part, "type_id": kind}}
        return {"SpecialToken": {"id": pieces[part], "type_id": kind}}

    single, pair = ([item(*part) for part in layout] for layout in frame)
    ids = [part for layout in frame for part, _ in layout if isinstance(part, int)]
    special = {pieces[i]: {"id": pieces[i], "ids": [i], "tokens": [pieces[i]]} for i in ids}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


def align(text: str, spellings: Sequence[bytes]) -> np.ndarray:
    """(tokens, 2): each one's start and end, without white space. One that is only that has an empty span."""
    spelled = b"".join(spellings).decode(errors="surrogateescape")
    (ours, ours_at), (theirs, theirs_at) = _letters(text), _letters(spelled)
    sizes = [len(character.encode(errors="surrogateescape")) for character in spelled]
    bytes_at = np.cumsum([0, *sizes])[theirs_at]
    found = _matched(ours, theirs)
    kept = found[:, 0] < found[:, 1]
    bytes_at, starts, ends = bytes_at[kept], ours_at[found[kept, 0], 0], ours_at[found[kept, 1] - 1, 1]

    edges = np.cumsum([0, *map(len, spellings)])
    first = np.searchsorted(bytes_at[:, 1], edges[:-1], "right")
    after = np.searchsorted(bytes_at[:, 0], edges[1:], "left")
    end = np.append(0, ends)[after]
    return np.stack([np.where(first < after, np.append(starts, 0)[first], end), end], axis=1)


@functools.cache
def _fold(character: str) -> str | None:
    """Without what tokenizers change: case, accents and width. None for a mark on the character before."""
    kind = unicodedata.category(character)
    if kind in ("Mn", "Me", "Cf"):
        return None
    if kind == "Cc" or character.isspace() or character == "\u2581":
        return ""
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(c for c in parts if unicodedata.category(c) not in ("Mn", "Zs")) or character


def _letters(text: str) -> tuple[str, np.ndarray]:
    """The folded text, and where in `text` each of its letters starts and ends."""
    folded = [*map(_fold, text), ""]
    bases = np.flatnonzero([each is not None for each in folded])
    counts = [len(each) for each in folded[:-1] if each is not None]
    return "".join(filter(None, folded)), np.stack([bases[:-1], bases[1:]], axis=1).repeat(counts, axis=0)


def _matched(ours: str, theirs: str) -> np.ndarray:
    """For each letter of `theirs`, the range of `ours` that it came from. An unknown token may hold many."""
    found: list[tuple[int, int]] = []
    at = 0
    while (done := len(found)) < len(theirs):
        if ours[at : at + 1] == theirs[done]:
            found.append((at, at + 1))
            at += 1
            continue
        surplus = (len(ours) - at) - (len(theirs) - done)
        windows = ours[at : at + _WINDOW + max(surplus, 0)], theirs[done : done + _WINDOW + max(-surplus, 0)]
        _, _, taken, _, count = difflib.SequenceMatcher(None, *windows, autojunk=False).get_opcodes()[0]
        # Several unknown tokens in a row share out what lies between the known ones.
        found += [(at + n * taken // count, at - (-(n + 1) * taken // count)) for n in range(count)]
        at += taken
    return np.array(found, int).reshape(-1, 2)


class Tokenizer(abc.ABC):
    """Adds no special tokens. Only `parse` reads text that spells one as that token. Safe across threads."""

    vocab_size: int
    eos: int
    """The id that ends a document."""
    stored_name: str
    """What `load_stored` needs to open the copy that `save` makes."""

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    @abc.abstractmethod
    def vocabulary(self) -> list[str]:
        """Each id's piece."""

    @property
    @abc.abstractmethod
    def special_tokens(self) -> dict[str, int]:
        """The pieces that are not text, and their ids."""

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """Stores a copy in `folder`."""

    @property
    def roles(self) -> dict[str, int]:
        """The ids of those of `ROLES` that it names. `eos` may be chosen without one."""
        ours = {"bos": BOS, "unk": UNK, "pad": PAD, "sep": "<sep>", "cls": "<cls>", "mask": "<mask>"}
        special = self.special_tokens
        return {role: special[name] for role, name in ours.items() if name in special} | {"eos": self.eos}

    @property
    def opening(self) -> list[int]:
        """What transformers puts before a text. Only a model that was trained elsewhere expects it."""
        parts = (part for part, _ in self.frame.single) if self.frame else ()
        return [int(part) for part in itertools.takewhile(lambda part: part != "A", parts)]

    @property
    def frame(self) -> Frame | None:
        """What transformers puts around a text or a pair."""
        return None

    def locate(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and for each the start and the end of its characters. White space belongs to none."""
        ids, spellings = self.encode(text), self._spellings
        return ids, align(text, [spellings[i] for i in ids.tolist()])

    @functools.cached_property
    def _spellings(self) -> list[bytes]:
        unknown = "\ufffd".encode()
        return [
            unknown if piece in self.special_tokens else self._spell(piece) for piece in self.vocabulary()
        ]

    def _spell(self, piece: str) -> bytes:
        return bytes.fromhex(byte[1]) if (byte := _BYTE.fullmatch(piece)) else piece.encode()

    def encode(self, text: str) -> np.ndarray:
        return np.concatenate([self.encode_piece(piece) for piece in self.pieces(text)], dtype=np.int32)

    def parse(self, text: str) -> np.ndarray:
        """As `encode`, but text that spells a special token is that token, as in transformers."""
        pieces = self.pieces(text, parse=True)
        return np.concatenate([self.parse_piece(piece) for piece in pieces], dtype=np.int32)

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Matches a special token in text, as group 1."""
        longest_first = sorted(filter(None, self.special_tokens), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def find_special(self, text: str) -> str | None:
        """The first special token that `text` spells."""
        match = self.special_pattern.search(text) if self._may_spell(text) else None
        return match[0] if match else None

    def _may_spell(self, text: str) -> bool:
        """Several times faster than the pattern."""
        return any(map(text.__contains__, self._initials))

    @functools.cached_property
    def _initials(self) -> set[str]:
        return {token[0] for token in self.special_tokens if token}

    def encode_piece(self, piece: str) -> np.ndarray:
        """The ids of one of `pieces`, in any integer type. A list of them costs more than some encodings."""
        return np.array(self._encode(piece), np.int32)

    def parse_piece(self, piece: str) -> np.ndarray:
        """As `encode_piece`, for one of `pieces(text, parse=True)`."""
        if not self.find_special(piece):
            return self.encode_piece(piece)
        parts, ids = self.special_pattern.split(piece), []
        for text, token in zip(parts[::2], parts[1::2], strict=False):
            ids += self._encode(self._before(token, text))
            ids.append(self.special_tokens[token])
        return np.array(ids + self._encode(parts[-1]), np.int32)

    def _before(self, token: str, text: str) -> str:
        """What a special token leaves of the text before it."""
        return text

    def pieces(self, text: str, parse: bool = False) -> Iterable[str]:
        """Cuts a long text, at places where the cut is seen not to change the ids of `encode`, or `parse`."""
        return self._long_pieces(text, parse) if len(text) > _PIECE else (text,)

    def _long_pieces(self, text: str, parse: bool) -> Iterator[str]:
        start = 0
        while cut := self._cut(text, start, parse):
            yield text[start : cut[0]]
            start = cut[1]
        yield text[start:]

    def _cut(self, text: str, start: int, parse: bool) -> tuple[int, int] | None:
        """Where the piece from `start` ends, and where the next begins."""
        limit, step = start + _LONGEST * _PIECE, _PIECE // 16
        for pattern in (_CUT, self.special_pattern) if parse else (_CUT,):
            search = start + _PIECE
            while match := pattern.search(text, search, limit):
                if (resume := self._resume(text, match.start(), parse)) is not None:
                    return match.start(), resume
                search = match.start() + step
        if len(text) <= limit:
            return None
        # No space will do. At worst a token or two here differ from those of the uncut text.
        return next(
            ((at, at) for at in range(limit - 64, limit) if self._resume(text, at, parse) == at), (limit,) * 2
        )

    def _resume(self, text: str, at: int, parse: bool) -> int | None:
        def ids(start: int, end: int) -> list[int]:
            return self.parse_piece(text[start:end]).tolist() if parse else self._encode(text[start:end])

        left, whole = ids(at - _CONTEXT, at), ids(at - _CONTEXT, at + _CONTEXT)
        resumes = (at, at + 1)  # some tokenizers put the space back by themselves
        return next((n for n in resumes if left + ids(n, at + _CONTEXT) == whole), None)

    def shares_ids(self, other: "Tokenizer") -> bool:
        """Whether one vocabulary is the start of the other."""
        count = min(self.vocab_size, other.vocab_size)
        return self.vocabulary()[:count] == other.vocabulary()[:count]

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Whether the two split ordinary text alike, as far as a few samples show."""
        return all(self._encode(probe) == other._encode(probe) for probe in _PROBES[:-1])

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of what the tokenizer does, whatever its name, its file or its library's version."""
        behaviour = [self.vocabulary(), self.eos, [self._encode(probe) for probe in _PROBES]]
        return hashlib.sha256(json.dumps(behaviour).encode()).hexdigest()[:16]


class Bytes(Tokenizer):
    """A byte of UTF-8 is its own id; the special tokens follow."""

    stored_name = "bytes"

    def __init__(self) -> None:
        self.vocab_size = len(self.vocabulary())
        self.eos = self.vocabulary().index(EOS)

    def _encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_piece(self, piece: str) -> np.ndarray:
        return np.frombuffer(piece.encode(), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i for i in ids if i < 256).decode(errors="replace")

    def vocabulary(self) -> list[str]:
        return [*(f"<0x{byte:02X}>" for byte in range(256)), PAD, UNK, BOS, EOS, *CONTROL]

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        return {piece: i for i, piece in enumerate(self.vocabulary()) if i >= 256}

    def save(self, folder: Path) -> None:
        """There is nothing to store."""
