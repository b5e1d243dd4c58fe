"""Parquet and Arrow, read in pyarrow's record batches."""

import contextlib
import functools
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

from llm.errors import UserError
from llm.readers import fields
from llm.readers.base import BadRecord, Document, File, Options, Record
from llm.readers.sources import REQUEST, Source, damaged

_BATCH_BYTES, _BATCH_ROWS = 1 << 22, 1024


class Parquet(File):
    @property
    def size(self) -> int:
        return 3 * self.source.size  # so that planning need not open every file

    @property
    def seeks(self) -> bool:
        return self.source.seeks

    def records(self, start: int = 0) -> Iterator[Record]:
        import pyarrow.parquet as pq

        # Each column has a buffer. With small ones, columns that lie far apart would take turns at requests.
        buffer = 1 << 20 if self.source.local else REQUEST
        with _opened(self.source) as stored:
            file = pq.ParquetFile(
                stored, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True
            )
            options, names = _settle(file.schema_arrow, self.options, self.name)
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            ends = list(itertools.accumulate((group.total_byte_size for group in groups), initial=0))
            cuts = [end * self.size // max(1, ends[-1]) for end in ends]
            before = 0
            for index, group in enumerate(groups):
                begin, span, rows = cuts[index], cuts[index + 1] - cuts[index], group.num_rows
                if rows and start <= begin + span:
                    for row, (columns, at) in enumerate(self._rows(file, index, names)):
                        if (offset := begin + row * span // rows) >= start:
                            where = f"{self.name}, row {before + row + 1}"
                            yield Record(offset, functools.partial(_load, columns, at, options, where))
                before += rows

    def _rows(self, file: Any, index: int, names: list[str]) -> Iterator[tuple[dict[str, Any], int]]:
        """Those of a row group, each as its batch's columns and its position in them."""
        group = file.metadata.row_group(index)
        size = max(1, min(_BATCH_ROWS, group.num_rows * _BATCH_BYTES // max(1, group.total_byte_size)))
        missing = group.num_rows
        for batch in file.iter_batches(size, [index], names, use_threads=False):
            yield from zip(itertools.repeat({name: batch[name] for name in names}), range(len(batch)))
            missing -= len(batch)
        if missing:
            raise damaged(self.name, "a column has too few rows.")


class Arrow(File):
    def records(self, start: int = 0) -> Iterator[Record]:
        import pyarrow as pa

        with _opened(self.source) as file:
            indexed = file.read(6) == b"ARROW1"
            file.seek(0)
            reader = pa.ipc.open_file(file) if indexed else pa.ipc.open_stream(file)
            batches = map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
            options, names = _settle(reader.schema, self.options, self.name)
            offset = before = 0
            for batch in batches:
                batch.validate(full=True)  # or a damaged offset would point outside the batch
                columns = {name: batch[name] for name in names}
                size, rows = batch.get_total_buffer_size(), len(batch)
                for row in range(rows):
                    load = functools.partial(
                        _load, columns, row, options, f"{self.name}, row {before + row + 1}"
                    )
                    yield Record(offset + row * size // rows, load)
                offset, before = offset + size, before + rows


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[IO[bytes]]:
    """Both formats need to seek, so a compressed file or a pipe is copied first."""
    import pyarrow as pa

    with (
        source.explained(),
        source.open_stored(REQUEST) if source.seeks else tempfile.TemporaryFile() as file,
    ):
        if not source.seeks:
            with source.open(REQUEST) as unpacked:
                shutil.copyfileobj(unpacked, file)
            file.seek(0)
        try:
            yield file
        except pa.ArrowException as error:
            raise damaged(source.name, error) from None


def _settle(schema: Any, options: Options, where: str) -> tuple[Options, list[str]]:
    """The options that fit the columns' types, and the columns to read."""
    import pyarrow as pa

    def example(kind: Any) -> Any:
        if pa.types.is_struct(kind):
            return {field.name: example(field.type) for field in kind}
        if pa.types.is_dictionary(kind):
            return example(kind.value_type)
        if pa.types.is_nested(kind):
            return []
        text = pa.types.is_null(kind) or "string" in str(kind) or "binary" in str(kind)
        return "" if text else 0.0 if pa.types.is_floating(kind) else 0

    options, names = (
        fields.settle({each.name: example(each.type) for each in schema}, options, where),
        schema.names,
    )
    if not options.all_fields:
        used = {
            fields.find_key(names, name) or fields.find_key(names, name.partition(".")[0])
            for name in (options.text_field, options.target_field)
            if name is not None
        }
        names = [name for name in names if name in used]
    if len(set(names)) < len(names):
        raise UserError(f"{where}: two of the columns {fields.listed(names)} have one name. Rename one.")
    return options, names


def _load(columns: Mapping[str, Any], row: int, options: Options, where: str) -> Document:
    try:
        record = {name: column[row].as_py() for name, column in columns.items()}
    except UnicodeDecodeError:
        raise BadRecord(f"{where}: a string is not UTF-8 text, as the format requires.") from None
    return fields.extract(record, options, where)
