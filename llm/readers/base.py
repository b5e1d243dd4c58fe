"""What every reader of users' files gives: inputs, their records, and the documents in those.

What the inputs that are one file have in common.
"""

import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from llm.errors import UserError
from llm.readers.sources import Source

Split = Literal["file", "paragraph", "line"]

MAX_DOCUMENT = 1 << 28  # characters in a document, or in a line


@dataclasses.dataclass(frozen=True)
class Options:
    """How to read. None stands for an option that the user did not give."""

    text_field: str | None = None
    target_field: str | None = None
    split: Split | None = None
    encoding: str = "utf-8"
    all_fields: bool = False
    """Whether documents need their whole record. If not, unused columns of a table may be left unread."""

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, UnicodeError):
            raise UserError(f"Unknown --encoding {self.encoding}; try utf-8, utf-16 or cp1252.") from None


@dataclasses.dataclass(frozen=True)
class Whole(Options):
    """Asks for each record's `fields` and `where`, with no text picked out."""

    all_fields: bool = True
    header: bool | None = None
    """Whether a table has one. None: it is guessed."""
    expected: tuple[str, ...] = ()
    """Names that show a row to be the header."""
    keep_empty: bool = False
    """Whether a table's blank rows are records."""


class Document(NamedTuple):
    text: str
    target: str | None = None
    """The other side of a pair."""
    fields: Mapping[str, Any] = types.MappingProxyType({})
    """The record, if it has fields. It is whole if the options ask for `all_fields`."""
    ids: np.ndarray | None = None
    """Of a file that holds tokens. They have no end-of-text id, and `text` is their decoding."""
    where: str = ""
    """The file and the line, if the options are `Whole`."""

    @property
    def empty(self) -> bool:
        if self.target is not None:
            return not (self.text.strip() and self.target.strip())
        return not (self.text if self.ids is None else len(self.ids))


class BadRecord(UserError):
    """A fault that ends with its record, so that the next one can be read. It names the file and the line."""


class Record(NamedTuple):
    offset: int
    """Where it starts, roughly in bytes of text. It never falls, and is the same for any `start`."""
    load: Callable[[], Document]
    """Does the costly part of the parsing, and may raise `BadRecord`. Valid until the next is drawn."""


class Input(Protocol):
    """One file, or files that are read side by side. It can be pickled, for another process to read."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """An estimate of the last offset. If the input `seeks`, no offset is greater."""

    @property
    def stamp(self) -> str:
        """Changes if the contents or the way to read them do, and is the same on every host."""

    @property
    def seeks(self) -> bool:
        """Whether `records` can begin in the middle without reading what comes before."""

    def records(self, start: int = 0) -> Iterator[Record]:
        """Those at or after the offset `start`, which is 0 unless the input `seeks`."""


@dataclasses.dataclass
class ReadStats:
    """Loads records, and counts those that are left out."""

    skip_bad: bool = False
    empty: int = 0
    skipped: int = 0
    first_skipped: str | None = None

    def load(self, record: Record) -> Document | None:
        try:
            document = record.load()
        except BadRecord as error:
            if not self.skip_bad:
                raise UserError(f"{error} --skip-bad leaves such records out, and counts them.") from None
            self.skipped += 1
            self.first_skipped = self.first_skipped or str(error)
            return None
        if document.empty:
            self.empty += 1
            return None
        return document

    def add(self, other: "ReadStats") -> None:
        self.empty += other.empty
        self.skipped += other.skipped
        self.first_skipped = self.first_skipped or other.first_skipped


def too_long(where: str, fix: str = "Split it.") -> UserError:
    return UserError(f"{where}: the document or line passes {MAX_DOCUMENT:,} characters. {fix}")


@dataclasses.dataclass
class File:
    source: Source
    options: Options

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def size(self) -> int:
        return self.source.size * (3 if self.source.compression else 1)

    @property
    def stamp(self) -> str:
        return f"{self.source.path.rpartition('/')[2]} {self.source.stamp} {self.options}"

    @property
    def seeks(self) -> bool:
        return False

    @property
    def whole(self) -> bool:
        """Whether it is one record."""
        return False

    @property
    def pipe(self) -> bool:
        return self.source.pipe

    def records(self, start: int = 0) -> Iterator[Record]:
        raise NotImplementedError
