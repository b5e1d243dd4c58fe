"""The folder lock, which keeps a second process out of a folder that is being written.

A lease does that on any file system and in a bucket. A flock beside it spares the wait for a dead holder's
lease, where one kernel sees both processes.
"""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from llm import failures, storage
from llm.distributed import watchdog
from llm.errors import UserError
from llm.lock.lease import BucketStore, FileStore, Lease, boot_id

_LOCK = ".lock"
_LEASE = ".lease"
NAMES = frozenset({_LOCK, _LOCK + _LEASE})
"""What `holding` may leave in a folder."""

_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    """A lock that this process holds."""

    def __init__(self, flock: "Flock | None", lease: Lease | None) -> None:
        self._flock = flock
        self._lease = lease
        watchdog.before_exit.add(self.release)

    def check(self) -> None:
        """Raises if the lock has been lost."""
        if self._lease:
            self._lease.check()

    def release(self) -> None:
        watchdog.before_exit.discard(self.release)
        if self._lease:
            self._lease.release()
        if self._flock:
            self._flock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


class _Busy(UserError):
    pass


@contextlib.contextmanager
def holding(folder: Path, busy: str) -> Iterator[Callable[[], None]]:
    """Makes the folder and locks it. Yields a function that raises if the lock has been lost.

    A folder that it made, and that is still empty at the end, is removed.
    """
    new = not storage.is_remote(folder) and storage.status(folder) is None
    storage.make_folder(folder)
    unused = False
    try:
        with acquire(folder / _LOCK, busy) as lock:
            try:
                yield lock.check
            finally:
                unused = new and storage.sizes(folder).keys() <= NAMES
                if unused:
                    storage.remove([folder / _LOCK])
    finally:
        if unused:
            with contextlib.suppress(OSError):
                folder.rmdir()


def is_held(folder: Path) -> bool:
    """Whether a live process is `holding` the folder. It writes nothing, and keeps no process out."""
    path = folder / _LOCK
    if storage.is_remote(folder):
        return _lease_for(path).is_held()
    flock = Flock(path)
    if storage.retrying(flock.is_held, path) and not _lease_for(path).is_foreign():
        return True
    return _lease_for(path, flock.scope).is_held()


def acquire(path: Path, busy: str) -> Lock:
    """Raises `busy` if a live process holds the lock. It waits only for a dead one's lease to expire."""
    if storage.is_remote(path):
        return Lock(None, _acquired(_lease_for(path), busy))
    flock = Flock(path)
    if not storage.retrying(flock.acquire, path):
        if not _lease_for(path).is_foreign():
            raise _Busy(busy)
        lease = _acquired(_lease_for(path), busy)
        storage.remove([path])  # its flock may never be released
        storage.retrying(flock.acquire, path)
        return Lock(flock, lease)
    try:
        return Lock(flock, _acquired(_lease_for(path, flock.scope), busy))
    except BaseException as error:
        if flock.scope and failures.is_full(error):  # the command may be the one that makes room
            return Lock(flock, None)
        flock.release()
        raise


def waiting(path: Path) -> Lock:
    """Waits for as long as a live process holds the lock."""
    while True:
        with contextlib.suppress(_Busy):
            return acquire(path, "")
        time.sleep(0.05)


def _lease_for(path: Path, flock_scope: str = "") -> Lease:
    path = path.with_name(path.name + _LEASE)
    if str(path).startswith("s3://"):
        raise UserError(f"{path.parent} cannot be locked. Use a shared file system, or gs://.")
    return Lease(BucketStore(path) if storage.is_remote(path) else FileStore(path), flock_scope)


def _acquired(lease: Lease, busy: str) -> Lease:
    holder = lease.acquire()
    if holder:
        raise _Busy(f"{busy} The lock's holder is {holder}.")
    return lease


class Flock:
    """flock(2), which the kernel releases when a process dies. A network file system may lack or fake it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scope = ""
        """The kernel and the file system, once `acquire` or `is_held` has found the lock free.

        Processes of the same scope see each other's flocks. Others may not, as with Lustre's `localflock`
        or NFS's `nolock`. It is empty where there are no flocks.
        """
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """False if another process holds it. True where there are no flocks."""
        while True:
            with contextlib.ExitStack() as stack:
                descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                stack.callback(os.close, descriptor)
                taken = _try_flock(descriptor, fcntl.LOCK_EX)
                if taken is None:
                    return True
                if taken and self._is_current(descriptor):
                    # A lock that keeps out not even this process proves nothing.
                    self.scope = _scope(descriptor) if self.is_held() else ""
                    self._descriptor = descriptor
                    _held_flocks.add(self)
                    stack.pop_all()
                    return True
                if not taken and not _try_flock(descriptor, fcntl.LOCK_SH):
                    return False
            time.sleep(0.01)  # `is_held` had it for a moment, or its holder has just deleted the file

    def is_held(self) -> bool:
        """Takes a shared lock, which needs no right to write, and which `acquire` waits out."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return False
        try:
            taken = _try_flock(descriptor, fcntl.LOCK_SH)
            self.scope = _scope(descriptor) if taken else ""
            return taken is False
        finally:
            os.close(descriptor)

    def release(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            _held_flocks.discard(self)
            os.close(descriptor)

    def _is_current(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), os.stat(self.path))
        except FileNotFoundError:
            return False


def _try_flock(descriptor: int, kind: int) -> bool | None:
    """None where there are no flocks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRNOS:
            raise
        return None
    return True


def _scope(descriptor: int) -> str:
    return f"{boot_id()} {os.fstat(descriptor).st_dev}"


def _close_in_child() -> None:
    """A fork would keep its parent's locks after the parent's death."""
    for each in list(_held_flocks):
        each.release()


_held_flocks: set[Flock] = set()
os.register_at_fork(after_in_child=_close_in_child)
