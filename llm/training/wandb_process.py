"""The process that talks to Weights & Biases, so that the trainer cannot be held up or ended by its client.

Its standard input has a JSON value on each line: the arguments of `wandb.init`, each line of the log, and an
exit status. Without that, the trainer was killed or another host failed, and a launcher will restart it.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm import failures, storage

FOLDER = "wandb"  # in the run's
RESUMABLE = (os.EX_TEMPFAIL, os.EX_UNAVAILABLE)
_TIMEOUTS = {"init_timeout": 60, "finish_timeout": 30}  # seconds; WANDB_INIT_TIMEOUT and so on replace them
_CLIENT_SECONDS = 100  # after the last line, for a client that keeps to neither
_COPY_SECONDS = 300


class _Messages:
    """All that has arrived. It is kept, so that an offline run can begin again from the first line."""

    def __init__(self) -> None:
        self._lines: list[bytes] = []
        self._arrived = threading.Condition()
        self.ended = threading.Event()

    def receive(self) -> None:
        whole = (line for line in sys.stdin.buffer if line.endswith(b"\n"))
        for line in itertools.chain(whole, [b"%d" % os.EX_UNAVAILABLE]):
            with self._arrived:
                self._lines.append(line)
                self._arrived.notify_all()
            if not line.startswith(b"{"):
                break
        self.ended.set()

    def __iter__(self) -> Iterator[Any]:
        for index in itertools.count():
            with self._arrived:
                while index == len(self._lines):
                    self._arrived.wait()
            yield json.loads(self._lines[index])


def _send(arguments: dict[str, Any], messages: _Messages, mode: str | None) -> None:
    import wandb

    timeouts: dict[str, Any] = {
        name: seconds
        for name, seconds in _TIMEOUTS.items()
        if name in wandb.Settings.model_fields and f"WANDB_{name.upper()}" not in os.environ
    }
    # A git remote's URL can hold a token. The command line that it records is this process's, which has none.
    settings = wandb.Settings(console="off", quiet=True, disable_git=True, save_code=False, **timeouts)
    given: dict[str, Any] = arguments | {"config": None, "mode": mode, "resume": "allow"}
    run = wandb.init(**given, settings=settings)
    run.config.update(arguments["config"], allow_val_change=True)
    # Its own steps cannot go back, as ours do after a crash or a rewind.
    run.define_metric("*", step_metric="step")
    for message in messages:
        if isinstance(message, dict):
            run.log(message)
            continue
        if message in RESUMABLE:  # with this, a status other than 0 counts as preempted, and not as failed
            run.mark_preempting()
        run.finish(exit_code=message)
        wandb.teardown()  # its service closes the run's file only after `finish` has returned
        return


def _send_or_store(arguments: dict[str, Any], messages: _Messages, folder: str) -> None:
    try:
        _send(arguments, messages, mode=None)
    except Exception as error:  # the client's errors share no base class
        _warn("Weights & Biases failed", error, f"Its data is kept in {folder}/{FOLDER}, for `wandb sync`.")
        try:
            with contextlib.suppress(Exception, SystemExit):  # it exits if its service has died
                sys.modules["wandb"].teardown(exit_code=1)
            _send(arguments, messages, mode="offline")
        except Exception as error:
            _warn("Weights & Biases failed offline too", error, "Training goes on without it.")


def _copy(staged: Path, folder: str) -> bool:
    """To a bucket: what `wandb sync` reads, and none of the client's own logs. Says whether it could."""
    try:
        for pattern in ("*run-*-*/*.wandb", "*run-*-*/files/*"):
            for path in filter(Path.is_file, (staged / FOLDER).glob(pattern)):
                storage.write(storage.resolve(folder) / str(path.relative_to(staged)), path.read_bytes())
    except Exception as error:
        _warn("The data for Weights & Biases was not copied", error, f"It is in {staged}.")
        return False
    return True


def _warn(what: str, error: Exception, outcome: str) -> None:
    with contextlib.suppress(OSError):  # whoever read the trainer's log may have gone
        print(f"Warning: {what}: {failures.cause(error)}. {outcome}", file=sys.stderr, flush=True)


def main() -> None:
    if not (first := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    arguments, messages = json.loads(first), _Messages()
    folder = arguments["dir"]
    staged = Path(tempfile.mkdtemp(prefix="llm-wandb-")) if "://" in folder else None
    arguments["dir"] = str(staged or folder)
    client = threading.Thread(target=_send_or_store, args=(arguments, messages, folder), daemon=True)
    client.start()
    threading.Thread(target=messages.receive, daemon=True).start()
    while not messages.ended.wait(_COPY_SECONDS):
        if staged:
            _copy(staged, folder)
    client.join(5)
    if staged and client.is_alive():  # a preempted machine may not last until it gives up
        _copy(staged, folder)
    client.join(_CLIENT_SECONDS)
    if staged and _copy(staged, folder):
        shutil.rmtree(staged, ignore_errors=True)
    # With the client's service, for which its exit handler would wait without limit.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
