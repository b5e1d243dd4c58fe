"""The files that a path, a folder, a glob or a URL stands for, and their bytes."""

import bz2
import contextlib
import dataclasses
import functools
import gzip
import logging
import lzma
import os
import re
import stat
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import fsspec
from fsspec.compression import zstd
from fsspec.implementations.local import LocalFileSystem

from llm import failures, storage
from llm.errors import Damaged, Fault, UserError
from llm.readers import listing
from llm.readers.reopening import open_retrying

log = logging.getLogger(__name__)

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_UNPACK: dict[str, Callable[..., Any]] = {
    "gzip": gzip.open,
    "zstd": zstd.open,
    "bz2": bz2.open,
    "xz": lzma.open,
}
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "Last-Modified", "created")
REQUEST = 1 << 25
"""Bytes to fetch at once from a file that is read through. The hub allows 3,000 requests in five minutes."""
_SERVICES = {"s3": "s3", "gs": "gs", "gcs": "gs"}

_RECORDS = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".wet"}
# What Hugging Face and Spark keep beside a data set's records.
_COMPANION = re.compile(
    r"(readme|licen[cs]e)(\.md|\.txt)?|(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}.*\.arrow"
    r"|_success|(_common)?_metadata|.*\.lock",
    re.IGNORECASE,
)
_HELD_OUT = re.compile(r"(^|/|-)(test|validation)(/|-\d|\.)")


@dataclasses.dataclass(frozen=True)
class Source:
    """One input file."""

    filesystem: Any
    path: str
    size: int = dataclasses.field(default=0, compare=False)
    """Stored bytes, or 0 if they are not known."""
    stamp: str = dataclasses.field(default="", compare=False)
    pipe: bool = dataclasses.field(default=False, compare=False)
    """It can be read once, and only by this process."""

    @property
    def local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    @functools.cached_property
    def name(self) -> str:
        """For messages and records, so a URL lacks its secrets and cannot be opened."""
        return self.path if self.local else failures.redacted(self.location)

    @property
    def location(self) -> str:
        return self.path if self.local else _url(self.filesystem, self.path)

    @property
    def bare_path(self) -> str:
        """Without a web address's query."""
        return self.path.partition("?")[0] if listing.is_web(self.filesystem) else self.path

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(PurePosixPath(self.bare_path).suffix.lower())

    @property
    def suffix(self) -> str:
        path = PurePosixPath(self.bare_path.lower())
        return (path.with_suffix("") if self.compression else path).suffix

    @property
    def seeks(self) -> bool:
        return self.size > 0 and not self.compression

    def open_stored(self, ahead: int = 1 << 22) -> IO[bytes]:
        """The bytes as they lie. Use it within `explained`. A request fetches `ahead` more than is read."""
        if self.pipe:
            return open(self.path, "rb")
        return open_retrying(functools.partial(self._open_once, ahead), self.name)

    def _open_once(self, ahead: int, again: bool) -> IO[bytes]:
        if (
            again
            and self.stamp
            and self.stamp not in [each.stamp for each in _list(self.filesystem, self.path)]
        ):
            raise UserError(f"{self.name} changed while it was read. Run the command again once it is whole.")
        if self.local:
            return open(self.path, "rb", buffering=0)
        return self.filesystem.open(self.path, "rb", block_size=ahead)

    @contextlib.contextmanager
    def open(self, ahead: int = 1 << 22) -> Iterator[IO[bytes]]:
        """The decompressed bytes. A failure to read them is a `UserError` or a `Fault`."""
        with self.explained(), self.open_stored(ahead) as file:
            if self.compression is None:
                yield file
            else:
                with _UNPACK[self.compression](file) as unpacked:
                    yield unpacked

    def explained(self) -> contextlib.AbstractContextManager[None]:
        return _explained(self.name)


def damaged(where: str, cause: object) -> Damaged:
    return Damaged(f"{where}: unreadable, damaged or cut short: {cause}")


def is_damage(error: Exception) -> bool:
    """Whether a decompressor raised it, and not the storage under it."""
    return isinstance(error, (*DAMAGE[1:], gzip.BadGzipFile)) or "data stream" in str(error)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, Fault):
        raise
    except Exception as error:  # remote clients' errors share no base class
        if failures.classify(error) is failures.Kind.TRANSIENT:
            raise failures.fault(error, name) from error
        if name.startswith(("gs://", "s3://")) and not is_damage(error):
            with contextlib.suppress(FileNotFoundError), storage.explained(cast(Path, name)):
                raise
        if failures.is_refusal(error):
            fix = (
                "the credentials, and that a signed URL has not expired"
                if "://" in name
                else "its permissions"
            )
            raise UserError(f"Access to {name} was refused ({failures.cause(error)}). Check {fix}.") from None
        if "://" in name or isinstance(error, DAMAGE):
            raise damaged(name, failures.redacted(str(error))) from None
        raise


def _url(filesystem: Any, path: str) -> str:
    url = filesystem.unstrip_protocol(path)
    scheme, _, rest = url.partition("://")
    return f"{_SERVICES.get(scheme, scheme)}://{rest}"


def find_sources(names: Sequence[str]) -> list[Source]:
    """Expands files, folders and globs: names in the order given, the files of each sorted, none twice."""
    return list(dict.fromkeys(source for name in names for source in _expand(name)))


def _expand(name: str) -> list[Source]:
    if "://" in name and ("?***" in name or "://***@" in name):
        raise UserError(f"{name} was stored without its secret. Give the whole URL again.")
    in_bucket = name.startswith(("gs:/", "s3:/"))
    try:
        filesystem, root = fsspec.url_to_fs(name)
    except (ValueError, ImportError) as error:
        if in_bucket:
            storage.resolve(name)
        raise UserError(failures.redacted(f"Cannot open {name}: {error}")) from None
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs a traceback for each error that it raises
    shown = failures.redacted(name) if "://" in name else name
    with _explained(shown):
        if found := failures.retrying(lambda: _list(filesystem, root), shown):
            return _without_companions(shown, root, found)
    if in_bucket:
        storage.resolve(name)  # it tells a missing bucket and a refusal from a missing file
    raise UserError(f"No file matches {shown}. Check the path.")


def _list(filesystem: Any, root: str) -> list[Source]:
    files = _local if isinstance(filesystem, LocalFileSystem) else _remote
    try:
        return sorted(files(filesystem, root), key=lambda source: source.path)
    except FileNotFoundError as error:
        if not failures.is_missing(error):  # fsspec raises this for any failure of a web server
            raise
        return []


def _visible(path: str, pattern: str) -> bool:
    """As in a shell, a wildcard does not match a hidden name."""
    return path.count("/.") <= pattern.count("/.")


def _local(filesystem: Any, root: str) -> Iterator[Source]:
    def walk(path: str) -> Iterator[Source]:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            raise UserError(f"{path} is a link to a file that is not there. Mend or remove it.") from None
        if stat.S_ISDIR(status.st_mode):
            for name in os.listdir(path):
                if not name.startswith("."):
                    yield from walk(os.path.join(path, name))
        elif stat.S_ISREG(status.st_mode) and not path.startswith(("/dev/stdin", "/dev/fd/", "/proc/")):
            yield Source(filesystem, path, status.st_size, f"{status.st_size} {status.st_mtime_ns}")
        else:
            yield Source(filesystem, path, 0, uuid.uuid4().hex, pipe=True)

    for match in [root] if storage.status(Path(root)) else listing.glob(filesystem, root):
        if _visible(match, root):
            yield from walk(match)


def _remote(filesystem: Any, root: str) -> Iterator[Source]:
    filesystem.invalidate_cache()
    try:
        matches = {root: filesystem.info(root)}
    except FileNotFoundError as error:
        if failures.classify(error) is failures.Kind.TRANSIENT:
            raise
        if not (matches := listing.glob(filesystem, root)):
            raise
    files: dict[str, dict[str, Any]] = {}
    for path, about in matches.items():
        if about["type"] != "directory":
            files[path] = about
        elif path.rstrip("/").rpartition("/")[0] not in matches:
            files |= listing.below(filesystem, path)
    for path, about in files.items():
        # A web console marks a folder with an empty object whose name ends in a slash.
        if _visible(path, root) and not path.endswith("/") and about["type"] != "directory":
            size = int(about.get("size") or 0)
            version = next((about[key] for key in _VERSIONS if about.get(key)), "")
            yield Source(filesystem, path, size, f"{size} {version}")


def _without_companions(name: str, root: str, found: list[Source]) -> list[Source]:
    """A data set's folder also holds files about it, which are no documents."""
    companions = {source: None for source in found if _COMPANION.fullmatch(source.path.rpartition("/")[2])}
    rest = [source for source in found if source not in companions]
    texts = [source for source in rest if source.suffix not in _RECORDS]
    tables = any(source.suffix in (".parquet", ".arrow") for source in rest)
    if not rest or (texts and not tables):
        return found
    if companions:
        log.warning(f"{name}: left out {_some(list(companions))}. To read such a file, name it.")
    if texts:
        log.warning(f"{name}: beside its tables, it has {_some(texts)} to read as plain text.")
    inside = {source: source.path.removeprefix(root) for source in rest}
    held_out = [source for source in rest if _HELD_OUT.search(inside[source])]
    if held_out and any("train" in path for path in inside.values()):
        log.warning(f"{name} holds several splits, and all are read, even {_some(held_out)}.")
    return rest


def _some(sources: Sequence[Source]) -> str:
    names = ", ".join(source.name for source in sources[:3])
    return names if len(sources) <= 3 else f"{names} and {len(sources) - 3:,} more"
