"""Training, validation and test splits, as the names of a folder's files show them."""

import collections
import re
from collections.abc import Collection, Mapping

from llm.readers.formats import CODE, MARKDOWN, RECORDS, TOKENS
from llm.readers.sources import Source

TRAIN, ALL = "train", "all"
# The words of the `datasets` library, and two more that are in use.
WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ANY = "|".join(WORDS)
_WORD = re.compile(rf"(?<![a-z])({_ANY})(?:set)?(?![a-z])")
# The word stands alone (val/, wiki.test.raw), starts a numbered name (test_2016_flickr), or names a shard.
_PLAIN = re.compile(
    rf"(?:^|(?<=[/.]))[-_ \d]*({_ANY})(?:[-_ ]?set)?(?=[/.]|$|[-_ ]?\d)"
    rf"|(?<![a-z])({_ANY})(?=[-_.]\d+-of-\d)"
)


def mentioned(text: str) -> set[str]:
    return {WORDS[word] for word in _WORD.findall(text.lower())}


def by_path(files: Mapping[str, Source]) -> dict[str, str | None] | None:
    """Each relative path's split, or None if its name is unclear. None if the names show no splits at all."""
    words = {path: found for path in files if (found := mentioned(path))}
    plain = {path: _plain(path) for path in words}
    if 2 * sum(source.named_form[0] in CODE | MARKDOWN for source in files.values()) > len(files):
        # Code has its train.py and its test/, and a manual its training.md.
        folders = {split for path in words if "/" in path for split in _plain(path.partition("/")[0])}
        if not ({TRAIN} < folders or all(plain.get(path) for path in files)):
            return None

    twins = _twins(words)
    fielded = {path for path in words if files[path].suffix in RECORDS | TOKENS}
    # A title may hold such a word by chance. A name among records rarely holds one of a held-out split.
    shown = any(plain.values()) or twins or any(words[path] != {TRAIN} for path in fielded)
    if not shown:
        suspect = len(words) == len(files) and {TRAIN} < set().union(*words.values())
        return dict.fromkeys(files) if suspect else None
    splits: dict[str, str | None] = dict.fromkeys(files)
    for path in words:
        found = plain[path] or twins.get(path) or (words[path] if path in fielded else set())
        splits[path] = min(found) if len(found) == 1 else None
    return splits


def _plain(path: str) -> set[str]:
    return {WORDS[first or second] for first, second in _PLAIN.findall(path.lower())}


def _twins(paths: Collection[str]) -> dict[str, set[str]]:
    """The splits of those that differ from another only in the split and in numbers, as wiki_val.txt may."""
    alike: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
    for path in paths:
        bare = re.sub(r"\d+", "0", path.lower())
        for match in _WORD.finditer(bare):
            after = re.sub(r"[-_.]?0", "", bare[match.end() :])
            alike[bare[: match.start()], after][path] = WORDS[match[1]]
    twins = collections.defaultdict(set)
    for group in alike.values():
        if len(set(group.values())) > 1:
            for path, split in group.items():
                twins[path].add(split)
    return twins
