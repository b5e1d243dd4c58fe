"""Which parts of the input are in a corpus that is still being prepared."""

import contextlib
import fnmatch
import hashlib
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pydantic

from llm import storage
from llm.data import checksums
from llm.data.destination import REQUESTS_AT_ONCE
from llm.data.layout import RECEIPT
from llm.data.shards import Written
from llm.readers.base import Tally
from llm.readers.parts import Plan
from llm.tokenizer.markers import MarkerCount

Place = tuple[int, int]
"""A part's group and stretch."""


class Receipt(pydantic.BaseModel):
    """Written once a part's files are in place."""

    key: str
    group: int
    stretch: int
    following: int | None
    written: Written | None
    tally: Tally
    markers: MarkerCount

    @property
    def files(self) -> dict[str, int]:
        if self.written is None:
            return {}
        shard, candidates = self.written
        return {
            shard.ids.name: shard.ids.size,
            shard.index.name: shard.index.size,
            checksums.name(shard.ids): checksums.size(shard.ids),
            candidates.name: candidates.size,
        }


def stem(plan: Plan, group: int, stretch: int) -> str:
    """How many stretches a compressed file has is known only once it is read, so numbers may have gaps."""
    return f"{stretch * len(plan.groups) + group:05d}"


def keys(plan: Plan, fingerprint: str, parse: bool) -> list[str]:
    """For each group, a hash of all that its shards depend on."""
    shared = [fingerprint, parse, plan.part_bytes, len(plan.groups)]
    groups = ([(each.name, each.stamp) for each in group.inputs] for group in plan.groups)
    return [hashlib.sha256(json.dumps([shared, inputs]).encode()).hexdigest()[:32] for inputs in groups]


def read(out: Path, group_keys: Sequence[str], skip_bad: bool) -> tuple[dict[Place, Receipt], int]:
    """The receipts that hold for this command, and the number of others."""
    found = storage.sizes(out)

    def valid(name: str) -> Receipt | None:
        with contextlib.suppress(pydantic.ValidationError, IndexError, FileNotFoundError):
            receipt = Receipt.model_validate_json(storage.read(out / name, 0, found[name]))
            same = receipt.key == group_keys[receipt.group] and (skip_bad or not receipt.tally.skipped)
            return receipt if same and receipt.files.items() <= found.items() else None
        return None

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        receipts = list(pool.map(valid, fnmatch.filter(found, f"*{RECEIPT}")))
    return {(each.group, each.stretch): each for each in receipts if each}, receipts.count(None)


def in_order(receipts: dict[Place, Receipt], groups: Iterable[int]) -> list[Receipt] | None:
    """All the parts of some groups, or None if one is missing: each receipt names the next."""
    chain = []
    for group in groups:
        stretch: int | None = 0
        while stretch is not None:
            if (receipt := receipts.get((group, stretch))) is None:
                return None
            chain.append(receipt)
            stretch = receipt.following
    return chain
