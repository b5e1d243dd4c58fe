"""A lease: a lock that its holder must renew, so that it ends by itself when the holder dies.

It is kept in a store: a small file or object, with conditional writes. A newcomer watches it, and times it by
its own clock or by the bucket's. No two clocks are compared.
"""

import contextlib
import dataclasses
import datetime
import email.utils
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from llm import storage
from llm.errors import Fault, UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

EXPIRY_SECONDS = 60.0
_REQUEST_SECONDS = 20


class StoredLease(NamedTuple):
    data: bytes
    version: Any
    """Differs after each write."""
    age: float
    """Seconds since it was written."""


@dataclasses.dataclass
class Holder:
    """What a lease holds, as JSON."""

    token: str = ""
    host: str = ""
    pid: int = 0
    pid_space: str = ""
    """Where `pid` means this process: a kernel's boot and a namespace."""
    flock: str = ""
    """Who would be kept out by the flock that it also holds, if any."""
    places: list[str] = dataclasses.field(default_factory=list)
    """Names for the folder in which it was taken, by which a copy of that folder is told apart."""
    renewals: int = 0

    @classmethod
    def of(cls, entry: StoredLease) -> "Holder":
        """With no token if the lease is only half written."""
        try:
            return cls(**json.loads(entry.data))
        except (ValueError, TypeError):
            return cls()

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.host}"


class Lease:
    """This process's handle on a lease. Once it is acquired, a thread renews it."""

    def __init__(self, store: "FileStore | BucketStore", flock: str = "") -> None:
        """`flock` is the scope of a flock on the same thing, which this process has found free."""
        self._store = store
        self._own = Holder(uuid.uuid4().hex, socket.gethostname(), os.getpid(), _pid_space(), flock)
        self._mutex = threading.Lock()
        self._released = threading.Event()
        self._renewed = 0.0

    def is_foreign(self) -> bool:
        """Whether it was taken on another machine or in another folder, so that a flock here proves nothing.

        An NFS server keeps the flocks of a node that has died, and a hard link shares its original's.
        """
        entry = self._retrying(self._store.read)
        holder = Holder.of(entry) if entry else Holder()
        return bool(holder.token) and (not holder.pid_space.startswith(boot_id()) or self._is_copy(holder))

    def is_held(self) -> bool:
        """Writes nothing. A holder that has died on another machine counts until its lease expires."""
        entry = self._retrying(self._store.read)
        if entry is None or self._is_void(entry):
            return False
        if abs(entry.age) < EXPIRY_SECONDS:
            return True
        if self._store.atomic:
            return False
        time.sleep(2 * self._store.renew_seconds)  # it may only be that the clocks differ
        again = self._retrying(self._store.read)
        return again is not None and again.version != entry.version

    def acquire(self) -> Holder | None:
        """Returns the live holder, having written nothing, or None once the lease is ours."""
        self._own.places = self._retrying(self._store.places)
        expired = False
        while True:
            entry = self._retrying(self._store.read)
            if entry is None:
                self._renewed = time.monotonic()
                self._retrying(lambda: self._store.create(self._own.encode()))
                if expired and not self._store.atomic:  # another that waited may be deleting ours
                    time.sleep(self._store.renew_seconds)
            elif Holder.of(entry).token == self._own.token:
                threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()
                return None
            elif self._is_void(entry):
                self._delete(entry)
            elif holder := self._wait_for_expiry(entry):
                return holder
            else:
                expired = True

    def check(self) -> None:
        """Raises unless the lease is still ours, with nearly all of its time left."""
        self._retrying(lambda: self._renew(if_older_than=2 * self._store.renew_seconds))

    def release(self) -> None:
        """If the storage fails, the lease is left to expire."""
        self._released.set()
        with self._mutex, contextlib.suppress(Exception):  # the clients' errors share no base class
            entry = self._store.read()
            if entry and Holder.of(entry).token == self._own.token:
                self._store.delete(entry)

    def _is_void(self, entry: StoredLease) -> bool:
        """Whether it is plain at once that no live process holds this lease."""
        holder = Holder.of(entry)
        if not holder.token:
            return False
        unlocked = bool(holder.flock) and holder.flock == self._own.flock
        expired = self._store.atomic and entry.age >= EXPIRY_SECONDS
        return unlocked or expired or self._is_copy(holder) or _has_exited(holder)

    def _is_copy(self, holder: Holder) -> bool:
        return set(holder.places).isdisjoint(self._retrying(self._store.places))

    def _wait_for_expiry(self, entry: StoredLease) -> Holder | None:
        """Returns the holder once it is seen to live, or None once its lease is gone."""
        period = self._store.renew_seconds
        last_renewal = time.monotonic()
        renewals = 0
        logged = False
        while True:
            time.sleep(period / 5)
            read_at = time.monotonic()
            now = self._retrying(self._store.read)
            if now is None:
                return None
            holder = Holder.of(now)
            if now.version != entry.version:
                entry = now
                last_renewal = time.monotonic()
                renewals += 1
            if renewals == 2:  # one may have been on its way when the holder died
                return holder
            silent = read_at - last_renewal
            if silent >= (EXPIRY_SECONDS if holder.token else 3 * period) or self._is_void(now):
                self._delete(now)
                return None
            if silent > 2 * period and holder.token and not logged:
                logged = True
                log.info(
                    "Waiting up to %.0f s for %s to expire: %s no longer renews it.",
                    EXPIRY_SECONDS,
                    self._store.path,
                    holder,
                )

    def _delete(self, entry: StoredLease) -> None:
        self._retrying(lambda: self._store.delete(entry))

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._store.renew_seconds):
            with contextlib.suppress(Exception):  # `check` reports a failure that lasts
                self._renew()

    def _renew(self, if_older_than: float = 0) -> None:
        """Only what is read decides: a write that is refused may be the retry of one that went through."""
        with self._mutex:
            folder = self._store.path.parent
            refused = None
            while not self._released.is_set():
                now = time.monotonic()
                entry = self._store.read()
                if entry is None:
                    raise Fault(
                        f"This process has lost its lock on {folder}, so it stops. The lock was deleted, or "
                        "it expired while this process was frozen or cut off. Run the same command again."
                    )
                holder = Holder.of(entry)
                if holder.token != self._own.token:
                    raise UserError(
                        f"Another process ({holder}) has taken over {folder} while this one was frozen or "
                        "cut off, so this one stops. Let the other go on."
                    )
                # This machine's clock stands still while it is suspended, and a bucket's does not.
                if now - self._renewed < if_older_than and entry.age < if_older_than:
                    return
                if entry.data == refused:
                    return
                self._own.renewals += 1
                if self._store.replace(entry, self._own.encode()):
                    self._renewed = now
                    return
                refused = self._own.encode()

    def _retrying(self, action: Callable[[], T]) -> T:
        return storage.retrying(action, self._store.path)


class FileStore:
    """A POSIX file. Only its creation is atomic, so a writer must read again to know that it has won."""

    renew_seconds = 1.0
    atomic = False
    """Whether conditions are exact, and `age` compares no two machines' clocks."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> StoredLease | None:
        try:
            with self.path.open("rb") as file:  # NFS checks its cache at each open
                data = file.read()
                return StoredLease(data, data, time.time() - os.fstat(file.fileno()).st_mtime)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def create(self, data: bytes) -> None:
        """Unless it exists."""
        try:
            file = self.path.open("xb")
        except FileExistsError:
            return
        try:
            with file:
                file.write(data)
        except OSError:
            self.path.unlink()
            raise

    def replace(self, old: StoredLease, data: bytes) -> bool:
        """In place: a late write then goes to the file that a successor has deleted, and not over its own."""
        with contextlib.suppress(FileNotFoundError), self.path.open("r+b") as file:
            if file.read() == old.data:
                file.seek(0)
                file.write(data.ljust(len(old.data)))
                return True
        return False

    def delete(self, old: StoredLease) -> None:
        now = self.read()
        if now and now.version == old.version:
            self.path.unlink(missing_ok=True)

    def places(self) -> list[str]:
        """A copy has none of its original's. Mounts may differ in the path, and FUSE in the inode."""
        folder = self.path.parent
        return [str(folder.resolve()), f"inode {folder.stat().st_ino}"]


class BucketStore:
    """An object in Google Cloud Storage, written with generation preconditions."""

    renew_seconds = 5.0  # the service takes one write a second to a name
    atomic = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._system, name = storage.filesystem(path)
        self._bucket, _, self._key = name.partition("/")

    def read(self) -> StoredLease | None:
        try:
            headers, body = self._request("GET")
            _, data = self._request("GET", alt="media")
        except FileNotFoundError:
            return None
        found = json.loads(body)
        written = datetime.datetime.fromisoformat(found["updated"])
        now = email.utils.parsedate_to_datetime(headers["Date"]) if "Date" in headers else written
        return StoredLease(data, found["generation"], (now - written).total_seconds())

    def create(self, data: bytes) -> None:
        self._upload(data, generation="0")

    def replace(self, old: StoredLease, data: bytes) -> bool:
        return self._upload(data, old.version)

    def delete(self, old: StoredLease) -> None:
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            self._request("DELETE", ifGenerationMatch=old.version)

    def places(self) -> list[str]:
        return [str(self.path)]

    def _request(self, method: str, **query: str) -> tuple[Any, bytes]:
        return self._system.call(
            method, "b/{}/o/{}", self._bucket, self._key, timeout=_REQUEST_SECONDS, **query
        )

    def _upload(self, data: bytes, generation: str) -> bool:
        try:
            storage.gcs_upload(self.path, data, ifGenerationMatch=generation, timeout=_REQUEST_SECONDS)
        except FileExistsError:  # gcsfs's name for 412, Precondition Failed
            return False
        return True


def boot_id() -> str:
    """Names the running kernel, which containers share."""
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if path.exists() else socket.gethostname()


def _pid_space() -> str:
    namespace = Path("/proc/self/ns/pid")
    return f"{boot_id()} {namespace.stat().st_ino if namespace.exists() else ''}"


def _has_exited(holder: Holder) -> bool:
    if holder.pid_space != _pid_space():
        return False
    try:
        os.kill(holder.pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
