"""A command as a process: its exit status after a failure, and its part in a multi-host job."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

import typer

from llm import failures
from llm.cli import console
from llm.distributed import hosts, watchdog
from llm.distributed.hosts import deferred_signals
from llm.errors import Diverged, Fault, Mismatch, Preempted, UserError


@contextlib.contextmanager
def exiting_on_failure() -> Iterator[None]:
    """Prints an error and exits with its status. On several hosts, the watchdog stops the others too."""
    try:
        yield
    except Preempted as stop:
        console.say(str(stop))
        sys.exit(os.EX_TEMPFAIL)
    except (Diverged, Mismatch) as error:
        console.say(f"Error: {error}")
        sys.exit(1)
    except Exception as error:
        cause = failures.translated(error)
        if not isinstance(cause, Fault | UserError):  # a bug
            if hosts.count() == 1:
                sys.excepthook = _print_redacted_traceback
                raise
            watchdog.fail(failures.redacted(f"Error on {hosts.name()}:\n{traceback.format_exc()}"), 1)
        status = os.EX_UNAVAILABLE if isinstance(cause, Fault) else 2
        if hosts.count() > 1:
            watchdog.fail(console.printable(failures.redacted(f"Error on {hosts.name()}: {cause}")), status)
        console.say(f"Error: {cause}")
        sys.exit(status)


def _print_redacted_traceback(kind: type[BaseException], error: BaseException, trace: object) -> None:
    console.say("".join(traceback.format_exception(error)).rstrip())


def take_part(on_all_hosts: bool) -> None:
    """Joins the job, or leaves the command to process 0."""
    if on_all_hosts:
        with deferred_signals() as interrupted:
            hosts.start(interrupted)
        watchdog.listen()
    elif not hosts.leave():
        raise typer.Exit


def start_devices() -> None:
    """On all hosts of a job, before anything else: JAX waits for minutes for a host whose devices fail."""
    from llm.distributed import accelerators

    accelerators.check(on_all_hosts=True)
