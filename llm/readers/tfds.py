"""TensorFlow Datasets (TFDS) without TensorFlow: reading a dataset's shards, and finding or building it."""

import contextlib
import dataclasses
import fnmatch
import functools
import importlib
import itertools
import json
import logging
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import fsspec

from llm import failures, lock
from llm.errors import Fault, UserError, did_you_mean
from llm.readers import fields
from llm.readers.base import MAX_DOCUMENT, BadRecord, Document, FileInput, LazyRecord, ReadOptions, too_long
from llm.readers.sources import READ_AHEAD, Source, damaged, expand, is_web, path_type
from llm.storage import expand_home

log = logging.getLogger(__name__)


_PREFIX = "tfds:"
_INFO = "dataset_info.json"
_FEATURES = "features.json"  # Hugging Face's folders have only the other
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_LIST_FEATURES = ("Sequence", "Dataset", "TranslationVariableLanguages")
# Builders that TFDS finds only once their packages are imported.
_PACKAGES = ("question_answering", "structured", "summarization", "text", "text_simplification", "translate")

_Examples = Generator[bytes | None, None, None]
"""A file's serialized examples after the first `skip`, whose `count` is checked. None is a damaged one."""


def is_dataset(name: str) -> bool:
    """Whether `name` is `tfds:NAME` or a prepared folder, with or without a split."""
    return name.startswith(_PREFIX) or bool(_folders_and_split(name)[0])


def open_dataset(name: str, options: ReadOptions, training: bool = True) -> list["TfdsShard"]:
    """Unless it is for `training`, the name must pick one of several splits."""
    if name.startswith(_PREFIX):
        dataset, at, after = name.removeprefix(_PREFIX).partition("@")
        folders, split = [_find_or_build(dataset)], after if at else None
    else:
        folders, split = _folders_and_split(name)
    if len(folders) != 1:
        raise UserError(f"{name} holds {len(folders)} TFDS datasets. Name one of: {', '.join(folders)}")
    return _open_shards(folders[0], "train" if split is None and training else split, options)


@dataclasses.dataclass(frozen=True)
class TfdsShard:
    """`take` examples after the first `skip`, of the `count` that the file should have."""

    source: Source
    file_format: str
    skip: int
    take: int
    count: int
    features: dict[str, bool]
    """Whether each feature holds lists, by its path."""
    options: ReadOptions
    seeks = False

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def size(self) -> int:
        return self.source.size * self.take // self.count

    @property
    def stamp(self) -> str:
        return f"{FileInput(self.source, self.options).stamp} {self.skip} {self.take}"

    def records(self, start: int = 0) -> Iterator[LazyRecord]:
        offset, end = 0, self.skip + self.take
        read = _FILE_FORMATS[self.file_format]
        with contextlib.closing(read(self.source, self.skip, self.count)) as examples:
            # Reading on to the end of a TFRecord file checks its count.
            wanted = examples if end == self.count else itertools.islice(examples, self.take)
            for number, example in enumerate(wanted, self.skip):
                yield LazyRecord(offset, functools.partial(self._load, example, number))
                offset += len(example or b"")

    def _load(self, example: bytes | None, number: int) -> Document:
        where = _where(self.source, number)
        if example is None:
            raise BadRecord(f"{where}: it fails its checksum. Copy the file again.")
        record = _decode_example(example, self.features, self.options.encoding)
        if record is None:
            raise BadRecord(f"{where}: it is damaged. Copy the file again.")
        # Every example has the same features, so a wrong field is no bad record.
        return fields.to_document(record, fields.resolve_options(record, self.options, where), where)


def _decode_example(example: bytes, features: dict[str, bool], encoding: str) -> dict[str, Any] | None:
    """Nested as the features are; None if damaged. What is not text, such as an image, stays bytes."""
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    try:
        stored = tf_example_pb2.Example.FromString(example).features.feature
    except DecodeError:
        return None
    record: dict[str, Any] = {}
    absent = set(features)
    for key in sorted(stored):
        feature, owner = stored[key], key
        while owner not in features and "/" in owner:
            owner = owner.rpartition("/")[0]
        absent.discard(owner)
        values = [_decode_if_text(value, encoding) for value in feature.bytes_list.value]
        values = values or [*feature.float_list.value, *feature.int64_list.value]
        _set_nested(record, key, values[0] if len(values) == 1 and not features.get(owner) else values)
    for key in sorted(absent):  # optional features
        _set_nested(record, key, None)
    return record


def _set_nested(record: dict[str, Any], key: str, value: Any) -> None:
    *outer, last = key.split("/")
    for name in outer:
        record = record.setdefault(name, {})
    record[last] = value


def _decode_if_text(value: bytes, encoding: str) -> str | bytes:
    try:
        return value.decode(encoding)
    except UnicodeError:
        return value


def _read_tfrecord(source: Source, skip: int, count: int) -> _Examples:
    import google_crc32c

    def intact(data: bytes, stored: bytes) -> bool:
        """TFRecord's masked CRC-32C."""
        crc = google_crc32c.value(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) % (1 << 32) == int.from_bytes(stored, "little")

    with source.open(READ_AHEAD) as file:
        for number in itertools.count():
            header = file.read(12)  # the length, and its checksum
            if not header:
                return _check_count(source, number, count)
            where = _where(source, number)
            if len(header) == 12 and not intact(header[:8], header[8:]):
                raise damaged(where, "its length fails its checksum. Copy the file again.")
            length = int.from_bytes(header[:8], "little")
            if len(header) < 12 or file.tell() + length + 4 > source.size:
                raise damaged(where, "the file ends inside it. Copy the file again.")
            if number < skip:
                file.seek(length + 4, 1)
            elif length > 4 * MAX_DOCUMENT:
                raise too_long(where)
            else:
                data = file.read(length)
                yield data if intact(data, file.read(4)) else None


def _read_array_record(source: Source, skip: int, count: int) -> _Examples:
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.ExitStack() as stack:
        path = source.path
        if not source.local:  # the library opens files by their names
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="llm-"))
            with source.open(READ_AHEAD) as file:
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


def _read_parquet(source: Source, skip: int, count: int) -> _Examples:
    import pyarrow
    from pyarrow import parquet

    advice = " Or build it again with --file_format array_record: TFDS 4.9.10 drops examples from Parquet."
    with source.open(READ_AHEAD) as file:
        try:
            table = parquet.ParquetFile(file, page_checksum_verification=True)
            _check_count(source, table.metadata.num_rows, count, advice)
            for group in range(table.num_row_groups):
                rows = table.metadata.row_group(group).num_rows
                if skip < rows:
                    column = table.read_row_group(group, use_threads=False).column("data")
                    yield from (value.as_py() for value in column[skip:])
                skip = max(0, skip - rows)
        except (pyarrow.ArrowException, KeyError) as error:
            raise damaged(source.name, error) from None


_FILE_FORMATS: dict[str, Callable[[Source, int, int], _Examples]] = {
    "array_record": _read_array_record,
    "parquet": _read_parquet,
    "tfrecord": _read_tfrecord,
}


def _check_count(source: Source, found: int, count: int, advice: str = "") -> None:
    if found != count:
        raise UserError(
            f"{source.name} has {found:,} examples, and dataset_info.json lists {count:,}. "
            f"It is cut short, or from another build. Copy both again.{advice}"
        )


def _where(source: Source, number: int) -> str:
    return f"{source.name}, example {number + 1}"


def _folders_and_split(name: str) -> tuple[list[str], str | None]:
    """The prepared folders, and the split. An @ that is part of a path starts no split."""
    folder, at, split = name.rpartition("@")
    try:
        if found := _prepared_folders(name):
            return found, None
        filesystem, path = fsspec.url_to_fs(name)
        if at and folder and "/" not in split and not path_type(filesystem, path):
            return _prepared_folders(folder) or [], split
    except Fault:
        raise
    except Exception:
        pass  # a mistake is explained when the name is read as files
    return [], None


def _prepared_folders(folder: str, depth: int = 2) -> list[str] | None:
    """The folder, or the versions of its configs. None if it holds anything else, which would go unread."""
    filesystem, path = fsspec.url_to_fs(folder)
    web = is_web(filesystem)
    if web and "?" in path:  # a name after it would only lengthen the query
        return None
    if all(path_type(filesystem, f"{path.rstrip('/')}/{file}") == "file" for file in (_FEATURES, _INFO)):
        return [folder.rstrip("/")]
    # A web server is asked nothing more, since listing a file downloads it.
    if not depth or web or path_type(filesystem, path) != "directory":
        return None
    found = []
    for child in _children(folder):
        below = _prepared_folders(f"{folder.rstrip('/')}/{child}", depth - 1)
        if below is None:
            return None
        found += below
    return found


def _children(folder: str) -> list[str]:
    filesystem, path = fsspec.url_to_fs(folder)
    if path_type(filesystem, path) != "directory":
        return []
    with Source(filesystem, path).explained():
        paths = failures.retrying(lambda: filesystem.ls(path, detail=False), folder)
    names = {each.rstrip("/").rpartition("/")[2] for each in paths if each.strip("/") != path.strip("/")}
    return sorted(name for name in names if not name.startswith(".") and "incomplete" not in name)


def _find_or_build(dataset: str) -> str:
    """The newest prepared version that fits the name, or else a new one."""
    naming = importlib.import_module("tensorflow_datasets.core.naming")
    try:
        parsed, settings = naming.parse_builder_name_kwargs(dataset)
        if parsed.namespace or set(settings) - {"config", "version"}:
            raise ValueError
    except ValueError:
        raise UserError(
            f"{_PREFIX}{dataset} is not of the form {_PREFIX}NAME[/CONFIG][:VERSION][@SPLIT]. "
            f"Community datasets are not fetched; give a prepared folder, without {_PREFIX} before it."
        ) from None
    data_dir = expand_home(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").rstrip("/")
    root = f"{data_dir}/{parsed.name}"
    config = settings.get("config") or _default_config(root)
    folder = f"{root}/{config}" if config else root
    wanted = str(settings.get("version", "*"))
    versions = [name for name in fnmatch.filter(_children(folder), wanted) if _VERSION.fullmatch(name)]
    for version in sorted(versions, key=lambda version: [*map(int, version.split("."))], reverse=True):
        if found := _prepared_folders(f"{folder}/{version}", 0):
            return found[0]
    try:
        return _build(parsed.name, settings, data_dir)
    except UserError as error:
        others = [each.removeprefix(f"{data_dir}/") for each in _prepared_folders(root) or []]
        names = [":".join(each.rsplit("/", 1)) for each in others] or _children(data_dir)
        names = [name for name in names if name not in ("downloads", parsed.name)]
        raise UserError(f"{error}\nPrepared there: {', '.join(names) or 'nothing'}.") from error.__cause__


def _default_config(root: str) -> str | None:
    filesystem, path = fsspec.url_to_fs(f"{root}/.config/metadata.json")
    with Source(filesystem, path).explained(), contextlib.suppress(FileNotFoundError, ValueError):
        metadata = json.loads(failures.retrying(lambda: filesystem.cat_file(path), root))
        return metadata.get("default_config_name")
    return None


def _open_shards(folder: str, split: str | None, options: ReadOptions) -> list[TfdsShard]:
    root = fsspec.url_to_fs(folder)[1].rstrip("/")
    files = {source.path.removeprefix(f"{root}/"): source for source in expand(folder)[1]}
    try:
        features = dict(_leaf_features(_read_json(files[_FEATURES])))
        file_format, splits = _parse_info(_read_json(files[_INFO]))
    except (UserError, Fault):
        raise
    except Exception as error:  # any shape of JSON may be there
        raise UserError(
            f"{folder} has a damaged {_INFO} or {_FEATURES} ({type(error).__name__}: {error}). Copy it again."
        ) from None
    if file_format not in _FILE_FORMATS:
        raise UserError(
            f"{folder} is in the form {file_format}. Prepare it as one of: {', '.join(_FILE_FORMATS)}."
        )
    sizes = ", ".join(f"{name} ({info.num_examples:,} examples)" for name, info in splits.items())
    how = (
        f"{folder} has: {sizes}. "
        "Put one after the name, as in @test, @train[:1%], @train[100:200] or @train+test."
    )
    if split is None and len(splits) > 1:
        raise UserError(f"Say which split to read. {how}")
    try:
        instructions = splits["all" if split is None else split].file_instructions
        problem = "holds no example"
    except (ValueError, KeyError, TypeError, AssertionError, NotImplementedError):
        instructions, problem = [], "is not a split, or a slice that lies within one"
    if not instructions:
        raise UserError(f"'{split}' {problem}. {how}")
    shards = []
    for each in instructions:
        source = files.get(each.filename)
        if source is None:
            raise UserError(f"{folder} lacks {each.filename}. Copy it too, or take a slice without it.")
        shards.append(
            TfdsShard(source, file_format, each.skip, each.take, each.examples_in_shard, features, options)
        )
    return shards


def _read_json(source: Source) -> Any:
    with source.open() as file:
        return json.loads(file.read())


def _parse_info(info: dict[str, Any]) -> tuple[str, Any]:
    """The format of the files, and TFDS's `SplitDict`, which is told of no folder and so opens nothing."""
    import tensorflow_datasets as tfds
    from google.protobuf import json_format

    messages = importlib.import_module("tensorflow_datasets.core.proto").dataset_info_pb2
    parsed = json_format.ParseDict(info, messages.DatasetInfo(), ignore_unknown_fields=True)
    if not parsed.splits:
        raise ValueError("it lists no splits")
    file_format = parsed.file_format or "tfrecord"
    template = tfds.core.ShardedFileTemplate(
        data_dir="", dataset_name=parsed.name, filetype_suffix=file_format
    )
    return file_format, tfds.core.SplitDict.from_proto(parsed.splits, template)


def _leaf_features(feature: dict[str, Any], path: str = "") -> Iterator[tuple[str, bool]]:
    """Each feature's path, and whether it holds lists. In an example, a list of one looks like a scalar.

    TFDS's own decoder would import any module that features.json names.
    """
    if "type" in feature:  # as older versions saved it
        name, content = feature["type"], feature["content"]
        content = json.loads(content) if isinstance(content, str) else content
        members = content.get("features", {}) if feature.get("proto_cls") else content
    else:
        name, content = feature["pythonClassName"], feature.get("tensor", {})
        members = feature.get("featuresDict", {}).get("features", {})
    kind = name.rpartition(".")[2]
    if kind == "FeaturesDict":
        for key, member in members.items():
            yield from _leaf_features(member, f"{path}/{key}" if path else key)
    else:
        has_shape = kind == "Tensor" and bool(content.get("shape"))
        yield path, kind in _LIST_FEATURES or "sequence" in feature or has_shape


def _build(name: str, settings: dict[str, Any], data_dir: str) -> str:
    """Runs the dataset's builder, and returns the prepared folder. `settings` has config and version."""
    import tensorflow_datasets as tfds

    # TFDS would ask Google's buckets about each dataset, and run builders from a community registry.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    visibility = importlib.import_module("tensorflow_datasets.core.visibility")
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    for package in _PACKAGES:
        importlib.import_module(f"tensorflow_datasets.{package}")

    config, version = settings.get("config"), settings.get("version")
    full = name + (f"/{config}" if config else "") + (f":{version}" if version else "")
    missing = f"tfds:{full} is not prepared in {data_dir} (TFDS_DATA_DIR)"
    known = tfds.list_builders(with_community_datasets=False)
    if name not in known:
        raise UserError(f"{missing}, nor in TFDS's catalogue.{did_you_mean(name, known)}")
    how = (
        "To build it with TFDS's own tool, install tensorflow, apache-beam and tensorflow-datasets in any "
        "environment, and run: "
        f"tfds build {shlex.quote(full)} --data_dir {shlex.quote(data_dir)}"
    )
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder_cls = tfds.builder_cls(name)
            if config and config not in builder_cls.builder_configs:
                configs = ", ".join(builder_cls.builder_configs) or "none"
                raise UserError(f"{missing}. Its configs are: {configs}.")
            if "://" in data_dir:
                raise UserError(f"{missing}, and is built here only in a local folder. {how}")
            if issubclass(builder_cls, tfds.core.BeamBasedBuilder):
                raise UserError(f"{missing}, and building it is a job for Apache Beam. {how}")
            Path(data_dir).mkdir(parents=True, exist_ok=True)
            with lock.waiting(Path(data_dir, f".{name}.lock")):  # other tasks may want it too
                builder = builder_cls(data_dir=data_dir, **settings)
                if not builder.is_prepared():
                    log.info(f"{missing}, so TFDS will download and build it.")
                    download = tfds.download.DownloadConfig(try_download_gcs=False)
                    # Writing TFRecord needs TensorFlow, and TFDS 4.9.10 drops examples from Parquet.
                    builder.download_and_prepare(download_config=download, file_format="array_record")
    except UserError:
        raise
    except Exception as error:  # a builder may raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:1000].rstrip(".")
        raise UserError(f"{missing}, and building it failed. {cause}. {how}") from error
    return str(builder.data_dir)
