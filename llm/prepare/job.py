"""Making a stored corpus from inputs: on all cores of all hosts, a shard at a time, and resumably."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from llm import failures, storage
from llm.config.data import SpecialTokenMode
from llm.data.corpus import Corpus
from llm.data.corpus_format import FORMAT, HELD_OUT, MANIFEST, RECEIPT, Manifest, id_dtype
from llm.distributed import hosts
from llm.errors import UserError
from llm.prepare import shards, workers
from llm.prepare import special_tokens as special
from llm.prepare.output import OutputFolder, claim
from llm.prepare.shards import DoneMarker, in_order, read_marker
from llm.prepare.validation import hold_out
from llm.readers.base import Input, ReadStats
from llm.readers.parts import Part, Plan
from llm.tokenizer import Tokenizer
from llm.tokenizer.prompts import MarkerCount

log = logging.getLogger(__name__)


VALIDATION = 0.02
_SHARED = "Give an --out that all hosts share, and that nothing else changes."


class Prepared(NamedTuple):
    corpus: Corpus
    left_out: ReadStats


@dataclasses.dataclass(frozen=True)
class _Work:
    plan: Plan
    keys: list[str]
    done: set[tuple[int, int | None]]
    tokenizer: Tokenizer
    destination: OutputFolder
    paired: bool
    special_tokens: SpecialTokenMode
    skip_bad: bool
    workers: int
    """On all hosts."""
    threads: int

    def __call__(self, worker: int, wrote: Callable[[int], None]) -> None:
        """Each shard is synced or uploaded in a thread, while the next is made."""
        with ThreadPoolExecutor(1) as pool:
            storing = pool.submit(lambda: None)
            for part in self.plan.parts(worker, self.workers, self.done):
                with contextlib.ExitStack() as staging:
                    self._write(part, staging.enter_context(self.destination.staging()), wrote)
                    storing.result()
                    storing = pool.submit(staging.pop_all().close)
            storing.result()

    def _write(self, part: Part, folder: Path, wrote: Callable[[int], None]) -> None:
        stem = shards.stem(self.plan, part.group, part.stretch)
        tally, markers, parse = ReadStats(self.skip_bad), MarkerCount(), self.special_tokens == "parse"
        documents = special.documents(part, tally, markers, self.tokenizer, self.special_tokens)
        written = shards.write_shard(
            folder, stem, documents, self.tokenizer, self.paired, parse, self.threads, wrote
        )
        receipt = DoneMarker(
            key=self.keys[part.group],
            group=part.group,
            stretch=part.stretch,
            following=part.following,
            written=written,
            tally=tally,
            markers=markers,
        )
        (folder / f"{stem}{RECEIPT}").write_text(receipt.model_dump_json(), encoding="utf-8")


def prepare(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    out: Path,
    *,
    paired: bool = False,
    validation: float = VALIDATION,
    special_tokens: SpecialTokenMode = None,
    skip_bad: bool = False,
    cores: int | None = None,
    part_bytes: int | None = None,
    progress: Callable[[int], None] = lambda tokens: None,
) -> Prepared | None:
    """Writes a corpus to `out`, which may be remote. All hosts call it, and the lead gets the result.

    The files depend neither on the hosts and `cores`, nor on how often the work was interrupted.
    `progress` gets this host's tokens so far, and may raise to stop.
    """
    inside = f"{out if storage.is_remote(out) else os.path.abspath(out)}/"
    inputs = [each for each in inputs if not each.name.startswith(inside)]
    plan = Plan(inputs, part_bytes)
    keys = shards.keys(plan, tokenizer.fingerprint, special_tokens == "parse")
    _check_agreement(keys)
    special.check_inputs(inputs, tokenizer, special_tokens)
    available = hosts.cores()
    cores = cores or available
    counts = hosts.gather(1 if plan.piped else min(cores, -(-plan.expected_parts // hosts.count())))
    first, own = sum(counts[: hosts.index()]), counts[hosts.index()]

    with failures.explained(str(out)), contextlib.ExitStack() as stack:
        start = None
        if hosts.is_process_0():
            destination = stack.enter_context(claim(out))
            start = destination.writer, _resume(destination, plan, keys, skip_bad)
        writer, done = hosts.broadcast(start)
        destination = OutputFolder(out, writer)
        hosts.once_visible(destination.is_ours, f"{out} is not the same folder on all hosts. {_SHARED}")
        done = {(group, stretch) for group, stretch in done}
        work = _Work(
            plan,
            keys,
            done,
            tokenizer,
            destination,
            paired,
            special_tokens,
            skip_bad,
            sum(counts),
            cores // own,
        )
        workers.run(work, range(first, first + own), progress)
        hosts.gather()

        result = None
        if hosts.is_process_0():
            parts = hosts.once_visible(
                lambda: in_order(read_marker(out, keys, skip_bad)[0], range(len(keys))),
                f"{out} lacks shards that were written to it. {_SHARED}",
            )
            result = _finish(work, parts, validation)
    hosts.gather()  # JAX would give the lead only minutes, once the others had left
    return Prepared(Corpus(out), result) if result else None


def _check_agreement(keys: list[str]) -> None:
    digests = hosts.gather(hashlib.sha256("".join(keys).encode()).hexdigest())
    if others := [number for number, digest in enumerate(digests) if digest != digests[0]]:
        raise UserError(
            f"Hosts 0 and {others[0]} see different input files or tokenizers. "
            "Put both in a bucket, or on a file system that all hosts mount at the same path."
        )


def _resume(
    destination: OutputFolder, plan: Plan, keys: list[str], skip_bad: bool
) -> list[tuple[int, int | None]]:
    """Clears all but the parts that still hold, and returns those, and the groups that they complete."""
    kept, stale = read_marker(destination.out, keys, skip_bad)
    names = {name for receipt in kept.values() for name in receipt.files}
    destination.clear(keep=names | {shards.stem(plan, *place) + RECEIPT for place in kept})
    if kept:
        log.info(f"Resuming: {len(kept):,} shard(s) are done.")
    if stale:
        log.info(f"Making {stale:,} shard(s) again, since their input, options or files have changed.")
    return [*kept, *((group, None) for group in range(len(keys)) if in_order(kept, [group]))]


def _finish(work: _Work, parts: list[DoneMarker], validation: float) -> ReadStats:
    destination, tokenizer, paired = work.destination, work.tokenizer, work.paired
    left_out, markers, mode = ReadStats(), MarkerCount(), work.special_tokens or "text"
    for part in parts:
        left_out.add(part.tally)
        special.add(markers, part.markers)
    stored = [part.written.shard for part in parts if part.written]
    candidates = [part.written.candidates for part in parts if part.written]
    if not stored and left_out.skipped:
        raise UserError(f"No record could be read. The first fault: {left_out.first_skipped}")
    if not stored and paired:
        raise UserError("The input holds no pair with text on both sides. Check the files and fields.")
    if not stored:
        raise UserError("The input holds no text. Check the files, and --text-field.")
    with destination.staging() as folder:
        held_out = hold_out(destination.out, stored, candidates, validation)
        (folder / HELD_OUT).write_bytes(held_out.entries.tobytes())  # `tofile` would lose the errno
        tokenizer.save(folder)
        manifest = Manifest(
            format=FORMAT if any(shard.inner_ends for shard in stored) else 1,
            dtype=id_dtype(tokenizer.vocab_size).str,
            tokenizer=tokenizer.stored_name,
            fingerprint=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
            eos=tokenizer.eos,
            paired=paired,
            special_tokens=mode,
            special_token_records=markers.marked,
            shards=stored,
            validation=shards.describe_shard(folder / HELD_OUT),
            evaluated=held_out.evaluated,
            validation_threshold=held_out.threshold,
        )
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1))
    return left_out
