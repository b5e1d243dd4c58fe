"""Which files a folder or a glob contributes: only its data, of one split, and each file once."""

import collections
import fnmatch
import logging
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping

from llm import failures
from llm.errors import UserError
from llm.readers import formats
from llm.readers.formats import BINARY, CODE, MARKDOWN, RECORDS, TOKENS
from llm.readers.sources import NoSuchFile, Source, expand
from llm.storage import expand_home

log = logging.getLogger(__name__)


TRAIN = "train"
ALL = "all"

_METADATA = re.compile(
    r"(?i:(readme|licen[cs]e|copying|notice|citation|datasheet)(\.(md|txt|rst|cff|bib))?"
    r"|(md5|sha\d*|check)sums?(\.\w+)?|.*\.(md5|sha\d+|crc|lock)"
    r"|(dataset_infos?|dataset_dict|state|config|meta|metadata|manifest|stats|index|vocab)\.json"
    r"|(tokenizer(_config)?|special_tokens_map|package(-lock)?|tsconfig)\.json"
    r"|cache-[0-9a-f]{16}.*\.arrow|_success|(_common)?_metadata|_(started|committed)_\d+|desktop\.ini"
    r")|(README|LICEN[CS]E)[-_.].*"
)
_BACKUP = re.compile(r"(.*)(~|\.bak|\.orig)")
_SYSTEM = re.compile(r"(^|/)(__MACOSX|__pycache__)/")
# A folder that has both files is one that `llm` or transformers wrote.
_OUTPUT_FOLDERS = {
    ("corpus.json", "*.index"): "a prepared corpus",
    ("UNFINISHED", "*"): "an unfinished corpus",
    ("run.json", "recipe.yaml"): "a run",
    ("sweep.json", "results.csv"): "a sweep",
    ("quickstart.json", "*"): "a quick start",
    ("config.json", "*.safetensors"): "a model",
    ("config.json", "pytorch_model*.bin"): "a model",
}
_FEW_SCRIPTS = 10

# The words of the `datasets` library, and two more that are in use.
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ANY_WORD = "|".join(_SPLIT_WORDS)
_WORD = re.compile(rf"(?<![a-z])({_ANY_WORD})(?:set)?(?![a-z])")
# The word stands alone (val/, wiki.test.raw), starts a numbered name (test_2016_flickr), or names a shard.
_CLEAR_WORD = re.compile(
    rf"(?:^|(?<=[/.]))[-_ \d]*({_ANY_WORD})(?:[-_ ]?set)?(?=[/.]|$|[-_ ]?\d)"
    rf"|(?<![a-z])({_ANY_WORD})(?=[-_.]\d+-of-\d)"
)


def select_files(name: str, encoding: str, training: bool, quiet: bool = False) -> list[Source]:
    """The files of `[FORMAT:]PATH[@SPLIT]`, sorted. Only for `training` is there a default split."""
    path, given = (name, None) if os.path.lexists(name) else formats.split_prefix(name)
    root, found, wanted = _list_with_splits(expand_home(path))
    if [source.path for source in found] == [root] and not wanted:
        sources = formats.identify(found, encoding, given)
    else:
        folder = _Selection(failures.redacted(path.rpartition("@")[0] if wanted else path), root, found)
        folder.drop_output_folders()
        folder.drop_metadata()
        folder.identify(encoding, given)
        folder.drop_links()
        if not given:
            folder.drop_scripts()
        folder.drop_other_splits(wanted, training)
        folder.check_copies()
        if not quiet:
            folder.report()
        sources = list(folder.files.values())
    for source in sources:
        formats.check_readable(source, given)
    return sources


def _list_with_splits(name: str) -> tuple[str, list[Source], set[str]]:
    """`expand`, and the splits that the name asks for.

    An @ starts a split only if the whole name matches nothing, since the hub's revisions have one too.
    """
    try:
        return *expand(name), set()
    except NoSuchFile:
        if "://" not in name and os.path.isfile(f"{name}.idx"):  # Megatron names a pair by its stem
            return *expand(f"{name}.bin"), set()
        path, _, after = name.rpartition("@")
        words = after.lower().split("+")
        if not path or not all(word in _SPLIT_WORDS or word == ALL for word in words):
            raise
    return *expand(path), {_SPLIT_WORDS.get(word, word) for word in words}


class _Selection:
    """The files of a folder or a glob, by their paths below it, while the rules thin them out."""

    def __init__(self, name: str, root: str, found: list[Source]) -> None:
        base = f"{root.rstrip('/')}/"
        while not all(source.path.startswith(base) for source in found):  # up to a glob's first wildcard
            base = base[: base.rfind("/", 0, -1) + 1]
        self.name = name
        self.pattern = root[len(base) :]
        """The part of a glob from the name that has its first wildcard."""
        self.typed = f"{posixpath.basename(base[:-1])}/{self.pattern}"
        self.files = {source.path[len(base) :]: source for source in found}
        self.left_out: dict[str, list[str]] = collections.defaultdict(list)

    def drop(self, reason: str, paths: Iterable[str]) -> None:
        for path in list(paths):
            del self.files[path]
            self.left_out[reason].append(path)
        if not self.files:
            raise UserError(f"{self.name} holds no data to read. {self._reasons()}")

    def inside(self, folder: str) -> list[str]:
        return [path for path in self.files if path.startswith(folder)]

    def ending_in(self, suffixes: Collection[str]) -> list[str]:
        return [path for path, source in self.files.items() if source.suffix in suffixes]

    def drop_output_folders(self) -> None:
        contents = collections.defaultdict(set)
        for path in self.files:
            folder, slash, file = path.rpartition("/")
            contents[folder + slash].add(file)
        for folder, names in sorted(contents.items()):
            made = [
                what
                for (marker, pattern), what in _OUTPUT_FOLDERS.items()
                if marker in names and fnmatch.filter(names, pattern)
            ]
            if made and not folder:
                raise UserError(f"{self.name} is {made[0]}, not text. Give the files that hold the text.")
            if made:
                self.drop(f"in {made[0]}", self.inside(folder))
            elif "curation.json" in names:
                others = [path for path in self.inside(folder) if not path.startswith(f"{folder}kept/")]
                self.drop("not kept by curation", others)
            elif folder and {"features.json", "dataset_info.json"} <= names:
                raise UserError(f"{self.name} holds a TFDS dataset, {folder}, among other files. Name each.")

    def drop_metadata(self) -> None:
        about = [p for p in self.files if _METADATA.fullmatch(posixpath.basename(p)) or _SYSTEM.search(p)]
        if self.pattern and len(about) == len(self.files):  # as in */README.md
            return
        if 2 * len(self.ending_in(MARKDOWN | CODE)) > len(self.files) and not self.ending_in(TOKENS):
            # In a manual or a source tree, the READMEs below the top are pages like the others.
            pages = set(self.ending_in(MARKDOWN))
            if pages.union(self.ending_in(CODE)).difference(about):
                about = [path for path in about if "/" not in path or path not in pages]
        if "input.txt" in self.files and "train.bin" in self.files:  # nanoGPT's source of both splits
            about.append("input.txt")
        self.drop("about the data", about)
        backups = filter(None, map(_BACKUP.fullmatch, self.files))
        self.drop("backups", [match[0] for match in backups if match[1] in self.files])

    def identify(self, encoding: str, given: str | None) -> None:
        self.drop("not text", self.ending_in(BINARY))
        sources = formats.identify(list(self.files.values()), encoding, given)
        self.files = dict(zip(self.files, sources, strict=True))
        # One that is named as text is refused later: it is likely in another encoding.
        self.drop("not text", [p for p in self.ending_in(BINARY) if self.files[p].named_form[0] != ".txt"])

    def drop_links(self) -> None:
        """The file's own name is kept, since a link's may hide its split or its format."""
        first: dict[object, str] = {}
        for path in sorted(self.files, key=lambda path: self.files[path].linked):
            first.setdefault(self.files[path].identity, path)
        links = [path for path, source in self.files.items() if first[source.identity] != path]
        self.drop("read by another name", links)

    def drop_scripts(self) -> None:
        """A few scripts, or pages beside records, are about the data. Many are the data."""
        with_records = self.ending_in(RECORDS | TOKENS)
        scripts = self.ending_in(CODE | MARKDOWN if with_records else CODE)
        size = sum(self.files[path].size for path in scripts)
        are_minor = 2 * len(scripts) <= len(self.files) or 2 * size < sum(s.size for s in self.files.values())
        if are_minor and len(scripts) <= _FEW_SCRIPTS:
            self.drop("scripts or notes", scripts)
        elif with_records:
            raise UserError(
                f"{self.name} holds both records ({_first_three(with_records)}) and code or Markdown "
                f"({_first_three(scripts)}). Pick the data with a quoted glob, or read all as plain text: "
                f"text:{self.name}"
            )

    def drop_other_splits(self, wanted: set[str], training: bool) -> None:
        if ALL in wanted:
            return
        found = infer_splits(self.files)
        if found is None and not wanted:
            return
        found = found or dict.fromkeys(self.files)
        members = collections.defaultdict(list)
        for path, split in found.items():
            members[split].append(path)
        alone = len(members) == 1 and None not in members
        if alone and not wanted and (not training or set(members) <= _splits_mentioned(self.typed)):
            return
        if not wanted and training and None not in members:
            wanted = {TRAIN}
        if not wanted or not wanted <= set(members):
            has = [f"{split or 'no clear split'}: {_first_three(paths)}" for split, paths in members.items()]
            choices = ", ".join(f"@{split}" for split in members if split)
            choices = f"{choices} or @all" if choices else "@all"
            raise UserError(
                f"Say which files of {self.name} to read. It has {'; '.join(has)}. "
                f"Name the files, or put the split after the name: {choices}."
            )
        for split, paths in members.items():
            if split not in wanted:
                self.drop(f"of the {split} split" if split else "of no clear split", paths)

    def check_copies(self) -> None:
        """One of x.jsonl and x.jsonl.gz may be half unpacked or edited, so neither is picked."""
        seen: dict[str, str] = {}
        for path, source in self.files.items():
            stem = path.rpartition(".")[0] if source.named_form[1] else path
            if source.suffix in RECORDS | {".txt", ".bin"} and stem.lower().endswith(source.suffix):
                stem = stem[: -len(source.suffix)]
            other = seen.setdefault(stem, path)
            if other != path:
                raise UserError(
                    f"{self.name} has {other} and {path}, which look like two forms of one file. Remove one, "
                    "pick one form with a quoted glob, or name both if they differ."
                )

    def report(self) -> None:
        log.info(f"{self.name}: reading {len(self.files):,} file(s): {_first_three(self.files)}.")
        if self.left_out:
            log.warning(f"{self.name}: {self._reasons()}")

    def _reasons(self) -> str:
        lists = "; ".join(f"{_first_three(paths)} ({reason})" for reason, paths in self.left_out.items())
        return f"Left out {lists}. To read such a file, name it."


def _first_three(paths: Collection[str]) -> str:
    shown = ", ".join(list(paths)[:3])
    return shown if len(paths) <= 3 else f"{shown} and {len(paths) - 3:,} more"


def _splits_mentioned(text: str) -> set[str]:
    return {_SPLIT_WORDS[word] for word in _WORD.findall(text.lower())}


def infer_splits(files: Mapping[str, Source]) -> dict[str, str | None] | None:
    """Each relative path's split, or None if its name is unclear. None if the names show no splits at all."""
    mentioned = {path: found for path in files if (found := _splits_mentioned(path))}
    named = {path: _splits_named(path) for path in mentioned}
    if 2 * sum(source.named_form[0] in CODE | MARKDOWN for source in files.values()) > len(files):
        # Code has its train.py and its test/, and a manual its training.md.
        top_folders = {path.partition("/")[0] for path in mentioned if "/" in path}
        has_split_folders = {TRAIN} < {split for folder in top_folders for split in _splits_named(folder)}
        if not has_split_folders and not all(named.get(path) for path in files):
            return None

    contrasted = _splits_by_contrast(mentioned)
    # A title may hold such a word by chance. A name among records rarely holds one of a held-out split.
    in_records = {path: found for path, found in mentioned.items() if files[path].suffix in RECORDS | TOKENS}
    if not (any(named.values()) or contrasted or any(found != {TRAIN} for found in in_records.values())):
        suspect = len(mentioned) == len(files) and {TRAIN} < set().union(*mentioned.values())
        return dict.fromkeys(files) if suspect else None
    splits: dict[str, str | None] = dict.fromkeys(files)
    for path in mentioned:
        found = named[path] or contrasted.get(path) or in_records.get(path, set())
        splits[path] = min(found) if len(found) == 1 else None
    return splits


def _splits_named(path: str) -> set[str]:
    return {_SPLIT_WORDS[first or second] for first, second in _CLEAR_WORD.findall(path.lower())}


def _splits_by_contrast(paths: Collection[str]) -> dict[str, set[str]]:
    """The splits of those that differ from another only in the split and in numbers, as wiki_val.txt may."""
    alike: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
    for path in paths:
        bare = re.sub(r"\d+", "0", path.lower())
        for match in _WORD.finditer(bare):
            after = re.sub(r"[-_.]?0", "", bare[match.end() :])
            alike[bare[: match.start()], after][path] = _SPLIT_WORDS[match[1]]
    splits = collections.defaultdict(set)
    for group in alike.values():
        if len(set(group.values())) > 1:
            for path, split in group.items():
                splits[path].add(split)
    return splits
