"""One shard of a TFDS dataset, in any of its three forms, and its examples as records."""

import contextlib
import dataclasses
import functools
import itertools
import shutil
import struct
import tempfile
from collections.abc import Callable, Generator, Iterator
from typing import Any

from llm import failures
from llm.errors import UserError
from llm.readers import fields, files
from llm.readers.base import BadRecord, Document, Options, Record
from llm.readers.sources import REQUEST, Source, damaged

# Each form gives a file's examples after the first `skip`, and checks their `count`. None is a damaged one.
Examples = Generator[bytes | None, None, None]
_PARQUET_FAULT = (
    " Or build it again with --file_format array_record: TFDS 4.9.10 drops examples from Parquet."
)


def _tfrecord(source: Source, skip: int, count: int) -> Examples:
    import google_crc32c

    def intact(data: bytes, stored: bytes) -> bool:
        crc = google_crc32c.value(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) % (1 << 32) == int.from_bytes(stored, "little")

    with source.open(REQUEST) as file:
        for number in itertools.count():
            if not (header := file.read(12)):
                return _check_count(source, number, count)
            where = _where(source, number)
            if len(header) == 12 and not intact(header[:8], header[8:]):
                raise damaged(where, "its length fails its checksum. Copy the file again.")
            if (
                len(header) < 12
                or file.tell() + (length := struct.unpack_from("<Q", header)[0]) + 4 > source.size
            ):
                raise damaged(where, "the file ends inside it. Copy the file again.")
            if number < skip:
                file.seek(length + 4, 1)
            elif length > 4 * files.MAX_DOCUMENT:
                raise files.too_long(where)
            else:
                data = file.read(length)
                yield data if intact(data, file.read(4)) else None


def _array_record(source: Source, skip: int, count: int) -> Examples:
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.ExitStack() as stack:
        path = source.path
        if not source.local:  # the library opens files by their names
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="llm-"))
            with source.open(REQUEST) as file:
                shutil.copyfileobj(file, copy)
            copy.flush()
            path = copy.name
        reader: Any = None

        def read(number: int) -> bytes:
            nonlocal reader
            try:
                if reader is None:
                    reader = ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
                    _check_count(source, reader.num_records(), count)
                    reader.seek(number)
                return reader.read()
            except (RuntimeError, IndexError) as error:
                reader = None  # a retry opens it again
                raise damaged(source.name, error) from error

        for number in range(skip, count):
            yield failures.retrying(functools.partial(read, number), source.name)


def _parquet(source: Source, skip: int, count: int) -> Examples:
    import pyarrow
    from pyarrow import parquet

    with source.open(REQUEST) as file:
        try:
            table = parquet.ParquetFile(file, page_checksum_verification=True)
            _check_count(source, table.metadata.num_rows, count, _PARQUET_FAULT)
            for group in range(table.num_row_groups):
                if skip < (rows := table.metadata.row_group(group).num_rows):
                    column = table.read_row_group(group, use_threads=False).column("data")
                    yield from (value.as_py() for value in column[skip:])
                skip = max(0, skip - rows)
        except (pyarrow.ArrowException, KeyError) as error:
            raise damaged(source.name, error) from None


FORMS: dict[str, Callable[[Source, int, int], Examples]] = {
    "array_record": _array_record,
    "parquet": _parquet,
    "tfrecord": _tfrecord,
}


def _check_count(source: Source, found: int, count: int, advice: str = "") -> None:
    if found != count:
        raise UserError(
            f"{source.name} has {found:,} examples, and dataset_info.json lists {count:,}. "
            f"It is cut short, or from another build. Copy both again.{advice}"
        )


def _where(source: Source, number: int) -> str:
    return f"{source.name}, example {number + 1}"


@dataclasses.dataclass(frozen=True)
class Shard:
    """`take` examples after the first `skip`, of the `count` that the file should have."""

    source: Source
    form: str
    skip: int
    take: int
    count: int
    features: dict[str, bool]
    options: Options
    seeks = False

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def size(self) -> int:
        return self.source.size * self.take // self.count

    @property
    def stamp(self) -> str:
        return f"{files.File(self.source, self.options).stamp} {self.skip} {self.take}"

    def records(self, start: int = 0) -> Iterator[Record]:
        offset, end = 0, self.skip + self.take
        with contextlib.closing(FORMS[self.form](self.source, self.skip, self.count)) as examples:
            # Reading on to the end of a TFRecord file checks its count.
            wanted = examples if end == self.count else itertools.islice(examples, self.take)
            for number, example in enumerate(wanted, self.skip):
                yield Record(offset, functools.partial(self._load, example, number))
                offset += len(example or b"")

    def _load(self, example: bytes | None, number: int) -> Document:
        where = _where(self.source, number)
        if example is None:
            raise BadRecord(f"{where}: it fails its checksum. Copy the file again.")
        if (record := _record(example, self.features, self.options.encoding)) is None:
            raise BadRecord(f"{where}: it is damaged. Copy the file again.")
        return fields.document(record, self.options, where)


def _record(example: bytes, features: dict[str, bool], encoding: str) -> dict[str, Any] | None:
    """Nested as the features are; None if damaged. What is not text, such as an image, stays bytes."""
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    try:
        stored = tf_example_pb2.Example.FromString(example).features.feature
    except DecodeError:
        return None
    whole: dict[str, Any] = {}
    absent = set(features)
    for key in sorted(stored):
        feature, owner = stored[key], key
        while owner not in features and "/" in owner:
            owner = owner.rpartition("/")[0]
        absent.discard(owner)
        values = [_text(value, encoding) for value in feature.bytes_list.value]
        values = values or [*feature.float_list.value, *feature.int64_list.value]
        _put(whole, key, values[0] if len(values) == 1 and not features.get(owner) else values)
    for key in sorted(absent):  # optional features
        _put(whole, key, None)
    return whole


def _put(record: dict[str, Any], key: str, value: Any) -> None:
    *outer, last = key.split("/")
    for name in outer:
        record = record.setdefault(name, {})
    record[last] = value


def _text(value: bytes, encoding: str) -> str | bytes:
    try:
        return value.decode(encoding)
    except UnicodeError:
        return value
