"""The folder that a corpus is written to: marked unfinished meanwhile, and cleared only if so marked."""

import contextlib
import dataclasses
import fnmatch
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llm import failures, storage
from llm.data.corpus_format import CANDIDATES, MANIFEST, RECEIPT, SUFFIX, TOKENIZER_FILES, UNFINISHED
from llm.distributed import hosts
from llm.errors import UserError
from llm.lock import NAMES, holding

log = logging.getLogger(__name__)


REQUESTS_AT_ONCE = 16
_LOCK, _STAGING = ".lock", ".staging-"
# Of a start that could not clean up.
_LEFTOVERS = (*NAMES, f"{_STAGING}*", f".{UNFINISHED}.*.partial")
_FOR_RESUMING = (f"*{RECEIPT}", f"*{CANDIDATES}")
_OUR_FILES = (MANIFEST, *_FOR_RESUMING, "*.tokens", "*.index", f"*{SUFFIX}", *TOKENIZER_FILES)


@dataclasses.dataclass(frozen=True)
class OutputFolder:
    """Any process of the job may write through it."""

    out: Path
    writer: str
    """The mark names the last job. One that has lost its lock, or has none as on S3, then stops."""

    def is_ours(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return storage.read(self.out / UNFINISHED, 0, len(self.writer)) == self.writer.encode()
        return False

    def check(self) -> None:
        if not self.is_ours():
            raise UserError(
                f"Another process has taken over {self.out}. Let it finish, or choose another --out."
            )

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A local folder, whose files then go to the corpus: each whole, and a receipt after the rest."""
        remote = storage.is_remote(self.out)
        prefix, parent = ("llm-", Path(tempfile.gettempdir())) if remote else (_STAGING, self.out)
        with failures.explained(str(parent)):
            folder = Path(storage.retrying(lambda: tempfile.mkdtemp("", prefix, parent), parent))
            try:
                yield folder
                self.check()
                names = sorted(storage.sizes(folder), key=lambda name: (name.endswith(RECEIPT), name))
                for name in names:
                    (storage.upload if remote else _move)(folder / name, self.out / name)
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def clear(self, keep: Collection[str] = (), patterns: Collection[str] = _OUR_FILES) -> None:
        """Removes what a preparation has written, and nothing else."""
        found = storage.sizes(self.out)
        for pattern in patterns:
            paths = [[self.out / name] for name in fnmatch.filter(found, pattern) if name not in keep]
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                list(pool.map(storage.remove, paths))
        if not storage.is_remote(self.out):
            for name in fnmatch.filter(found, f"{_STAGING}*"):
                shutil.rmtree(self.out / name, ignore_errors=True)


def _move(source: Path, path: Path) -> None:
    # Not retried: the kernel may drop the pages that an fsync failed to write, and then let the next succeed.
    with source.open("rb") as file:
        os.fsync(file)
    source.replace(path)


@contextlib.contextmanager
def claim(out: Path) -> Iterator[OutputFolder]:
    """A failure leaves the folder unfinished if it has a finished shard, and else leaves nothing."""
    destination, mark = OutputFolder(out, uuid.uuid4().hex), out / UNFINISHED
    remote = storage.is_remote(out)
    _refuse_existing(out)
    with contextlib.ExitStack() as stack:
        if not str(out).startswith("s3://"):  # which has no leases
            busy = f"Another process is writing {out}. Wait for it, or choose another --out."
            stack.enter_context(holding(out, busy))
            if not remote:
                stack.callback(_remove_lock, out)
            _refuse_existing(out)  # the lock's last holder may have just finished
        storage.write(mark, destination.writer.encode())
        try:
            yield destination
            destination.check()
        except BaseException:
            # If this fails too, the mark stays, and the first error is reported.
            with contextlib.suppress(UserError, OSError):
                alone = hosts.count() == 1 and destination.is_ours()
                if alone and not fnmatch.filter(storage.sizes(out), "[0-9]*.tokens"):
                    destination.clear()
                    storage.remove([mark])
            raise
        if not remote:  # or a power cut could keep the mark's removal, and lose a file's name
            storage.retrying(lambda: storage.sync_folder(out), out)
        storage.remove([mark])
        try:
            destination.clear(patterns=_FOR_RESUMING)
        except (UserError, OSError) as error:  # the same command would now be refused
            left = " and ".join(_FOR_RESUMING)
            log.warning(f"The corpus is whole. Its {left} files are left, and can be deleted: {error}")


def _remove_lock(out: Path) -> None:
    with contextlib.suppress(OSError):
        (out / _LOCK).unlink()


def _refuse_existing(out: Path) -> None:
    remote = storage.is_remote(out)
    found = [name for name in storage.sizes(out) if not any(fnmatch.fnmatch(name, p) for p in _LEFTOVERS)]
    with storage.explained(out):
        if UNFINISHED not in found and (found or (out.is_file() if remote else storage.is_file(out))):
            raise UserError(f"{out} already exists. Choose another --out, or remove it first.")
