"""Finding the shards of a TensorFlow Datasets dataset that a name, a split and a slice stand for."""

import contextlib
import fnmatch
import importlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import fsspec

from llm import failures
from llm.errors import Fault, UserError, expand_home
from llm.readers import listing
from llm.readers.base import Options
from llm.readers.sources import Source, expand
from llm.readers.tfds_build import build
from llm.readers.tfds_shards import FORMS, Shard

PREFIX = "tfds:"
_INFO, _FEATURES = "dataset_info.json", "features.json"  # Hugging Face's folders have only the first
_LISTS = ("Sequence", "Dataset", "TranslationVariableLanguages")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def claims(name: str) -> bool:
    """Whether `name` is `tfds:NAME` or a prepared folder, with or without a split."""
    return name.startswith(PREFIX) or bool(_in_folder(name)[0])


def open_dataset(name: str, options: Options, training: bool = True) -> list[Shard]:
    """Unless it is for `training`, the name must pick one of several splits."""
    if name.startswith(PREFIX):
        dataset, at, after = name.removeprefix(PREFIX).partition("@")
        folders, split = [_by_name(dataset)], after if at else None
    else:
        folders, split = _in_folder(name)
    if len(folders) != 1:
        raise UserError(f"{name} holds {len(folders)} TFDS datasets. Name one of: {', '.join(folders)}")
    return _shards(folders[0], "train" if split is None and training else split, options)


def _in_folder(name: str) -> tuple[list[str], str | None]:
    """The prepared folders, and the split. An @ that is part of a path starts no split."""
    folder, at, split = name.rpartition("@")
    try:
        if found := _prepared(name):
            return found, None
        filesystem, path = fsspec.url_to_fs(name)
        if at and folder and "/" not in split and not listing.kind(filesystem, path):
            return _prepared(folder) or [], split
    except Fault:
        raise
    except Exception:
        pass  # a mistake is explained when the name is read as files
    return [], None


def _prepared(folder: str, depth: int = 2) -> list[str] | None:
    """The folder, or the versions of its configs. None if it holds anything else, which would go unread."""
    filesystem, path = fsspec.url_to_fs(folder)
    web = listing.is_web(filesystem)
    if web and "?" in path:  # a name after it would only lengthen the query
        return None
    if all(listing.kind(filesystem, f"{path.rstrip('/')}/{file}") == "file" for file in (_FEATURES, _INFO)):
        return [folder.rstrip("/")]
    # A web server is asked nothing more, since listing a file downloads it.
    if not depth or web or listing.kind(filesystem, path) != "directory":
        return None
    found = []
    for child in _children(folder):
        if (below := _prepared(f"{folder.rstrip('/')}/{child}", depth - 1)) is None:
            return None
        found += below
    return found


def _children(folder: str) -> list[str]:
    filesystem, path = fsspec.url_to_fs(folder)
    if listing.kind(filesystem, path) != "directory":
        return []
    with Source(filesystem, path).explained():
        paths = failures.retrying(lambda: filesystem.ls(path, detail=False), folder)
    names = {each.rstrip("/").rpartition("/")[2] for each in paths if each.strip("/") != path.strip("/")}
    return sorted(name for name in names if not name.startswith(".") and "incomplete" not in name)


def _by_name(dataset: str) -> str:
    """The newest prepared version that fits the name, or else a new one."""
    naming = importlib.import_module("tensorflow_datasets.core.naming")
    try:
        parsed, settings = naming.parse_builder_name_kwargs(dataset)
        if parsed.namespace or set(settings) - {"config", "version"}:
            raise ValueError
    except ValueError:
        raise UserError(
            f"{PREFIX}{dataset} is not of the form {PREFIX}NAME[/CONFIG][:VERSION][@SPLIT]. "
            f"Community datasets are not fetched; give a prepared folder, without {PREFIX} before it."
        ) from None
    data_dir = expand_home(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").rstrip("/")
    root = f"{data_dir}/{parsed.name}"
    config = settings.get("config") or _default_config(root)
    folder = f"{root}/{config}" if config else root
    wanted = str(settings.get("version", "*"))
    versions = [name for name in fnmatch.filter(_children(folder), wanted) if _VERSION.fullmatch(name)]
    for version in sorted(versions, key=lambda version: [*map(int, version.split("."))], reverse=True):
        if found := _prepared(f"{folder}/{version}", 0):
            return found[0]
    try:
        return build(parsed.name, settings, data_dir)
    except UserError as error:
        others = [each.removeprefix(f"{data_dir}/") for each in _prepared(root) or []]
        names = [":".join(each.rsplit("/", 1)) for each in others] or _children(data_dir)
        names = [name for name in names if name not in ("downloads", parsed.name)]
        raise UserError(f"{error}\nPrepared there: {', '.join(names) or 'nothing'}.") from error.__cause__


def _default_config(root: str) -> str | None:
    filesystem, path = fsspec.url_to_fs(f"{root}/.config/metadata.json")
    with Source(filesystem, path).explained(), contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(failures.retrying(lambda: filesystem.cat_file(path), root)).get(
            "default_config_name"
        )
    return None


def _shards(folder: str, split: str | None, options: Options) -> list[Shard]:
    root = fsspec.url_to_fs(folder)[1].rstrip("/")
    files = {source.path.removeprefix(f"{root}/"): source for source in expand(folder)[1]}
    try:
        features = dict(_leaves(_json(files[_FEATURES])))
        form, splits = _splits(_json(files[_INFO]))
    except (UserError, Fault):
        raise
    except Exception as error:  # any shape of JSON may be there
        raise UserError(
            f"{folder} has a damaged {_INFO} or {_FEATURES} ({type(error).__name__}: {error}). Copy it again."
        ) from None
    if form not in FORMS:
        raise UserError(f"{folder} is in the form {form}. Prepare it as one of: {', '.join(FORMS)}.")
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
        if (source := files.get(each.filename)) is None:
            raise UserError(f"{folder} lacks {each.filename}. Copy it too, or take a slice without it.")
        shards.append(Shard(source, form, each.skip, each.take, each.examples_in_shard, features, options))
    return shards


def _json(source: Source) -> Any:
    with source.open() as file:
        return json.loads(file.read())


def _splits(info: dict[str, Any]) -> tuple[str, Any]:
    """The form of the files, and TFDS's `SplitDict`, which is told of no folder and so opens nothing."""
    import tensorflow_datasets as tfds
    from google.protobuf import json_format

    messages = importlib.import_module("tensorflow_datasets.core.proto").dataset_info_pb2
    parsed = json_format.ParseDict(info, messages.DatasetInfo(), ignore_unknown_fields=True)
    if not parsed.splits:
        raise ValueError("it lists no splits")
    form = parsed.file_format or "tfrecord"
    template = tfds.core.ShardedFileTemplate(data_dir="", dataset_name=parsed.name, filetype_suffix=form)
    return form, tfds.core.SplitDict.from_proto(parsed.splits, template)


def _leaves(feature: dict[str, Any], path: str = "") -> Iterator[tuple[str, bool]]:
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
            yield from _leaves(member, f"{path}/{key}" if path else key)
    else:
        yield (
            path,
            bool(kind in _LISTS or "sequence" in feature or (kind == "Tensor" and content.get("shape"))),
        )
