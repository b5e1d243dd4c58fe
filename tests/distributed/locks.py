"""Holders of a lock in other processes, on file systems of each kind, and on other machines."""

import contextlib
import subprocess
import sys

from llm.lock import lease

HOLDER = """
import errno, fcntl, sys
from llm import lock, storage
from llm.distributed import watchdog
from llm.lock import lease
folder, flocks, machine = sys.argv[1:]
def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = {"shared": fcntl.flock, "local": lambda *_: None, "none": no_flock}[flocks]
if machine == "other":
    lease.boot_id = lock.boot_id = lambda: "another kernel"
if machine == "container":
    lease._pid_space = lambda: lease.boot_id() + " another namespace"
lease.FileStore.renew_seconds = lease.BucketStore.renew_seconds = 0.05
with lock.holding(storage.resolve(folder), "busy") as check:
    print("held", flush=True)
    for line in sys.stdin:
        try:
            eval(line)
            print("ok", flush=True)
        except Exception as error:
            print(type(error).__name__, error, flush=True)
"""


@contextlib.contextmanager
def holder(folder, flocks="shared", machine="same"):
    command = [sys.executable, "-c", HOLDER, str(folder), flocks, machine]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "held\n"
            yield process
        finally:
            process.kill()


def ask(process, expression):
    print(expression, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def hurry(monkeypatch):
    for store in (lease.FileStore, lease.BucketStore):
        monkeypatch.setattr(store, "renew_seconds", 0.05)


@contextlib.contextmanager
def expiring(monkeypatch, seconds=0.3):
    """Only for a holder that is dead or frozen: a busy machine could keep a live one silent for that long."""
    with monkeypatch.context() as patch:
        patch.setattr(lease, "EXPIRY_SECONDS", seconds)
        yield


def forbid_waiting(monkeypatch):
    monkeypatch.setattr(lease.Lease, "_wait_for_expiry", None)
