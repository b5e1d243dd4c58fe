"""A folder of checkpoints: listing, committing, deleting and moving them. It needs no JAX.

On a disk, a checkpoint is written under a temporary name and renamed when whole. In a bucket, it is written
in place and gets a last file.
"""

import contextlib
import errno
import functools
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from llm import failures, storage
from llm.errors import Fault, UserError

# Orbax's names.
COMMITTED, STEP_METADATA, _TEMPORARY = "commit_success.txt", "_CHECKPOINT_METADATA", ".orbax-checkpoint-tmp"
NOTES, NOTES_FILE = "notes", "notes/metadata"
SUMS, PLAIN_SUMS = "mixed_checksums", "checksums"  # keys of the notes

# gcsfuse answers a folder's rename with EMFILE or ENOTSUP, unless the bucket is hierarchical.
_CANNOT_RENAME = (errno.EMFILE, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EXDEV)


def saved_steps(folder: Path) -> list[int]:
    """The steps of the complete checkpoints."""
    steps = sorted(int(name) for name in storage.sizes(folder) if _is_step(name))
    if storage.is_remote(folder):
        return [step for step in steps if _is_committed(folder / str(step))]
    return steps


def _is_step(name: str) -> bool:
    return name.isdecimal() and name == str(int(name))


def _is_committed(path: Path) -> bool:
    return COMMITTED in storage.sizes(path)


def clear_unfinished(folder: Path) -> None:
    """Deletes what interrupted saves and deletions have left, and nothing else."""
    for name in storage.sizes(folder):
        if storage.is_remote(folder):
            if _is_step(name) and not _is_committed(folder / name):
                delete(folder / name)
        elif _is_step(name.partition(".")[0]) and _TEMPORARY in name:
            with _deleting(folder / name):
                _remove(folder / name)


def check_renames(folder: Path) -> None:
    """Makes the folder, and refuses it if a checkpoint could not be committed there."""
    if storage.is_remote(folder):
        return
    before, after = _temporary(folder / "0"), _temporary(folder / "0")
    try:
        with failures.explained(str(folder)):
            storage.make_folder(before / "tree")
            storage.retrying((before / "tree/file").touch, folder)
            _rename(before, after)
    finally:
        for path in (before, after):
            with contextlib.suppress(OSError):  # `clear_unfinished` will take it
                _remove(path)


def begin(path: Path, trees: list[str]) -> str:
    """Returns the name under which to write the checkpoint `path`. No other attempt on a disk has it."""
    if _is_committed(path) if storage.is_remote(path) else storage.status(path):
        raise UserError(f"{path} exists, and a checkpoint is never overwritten. Move it out of its folder.")
    if storage.is_remote(path):
        storage.remove_tree(path)
        return path.name
    staged = _temporary(path)
    for name in (*trees, NOTES):
        storage.make_folder(staged / name)
    return staged.name


def commit(staged: Path, path: Path) -> None:
    """Once this returns, the checkpoint survives a power cut."""
    if not storage.is_remote(path):
        _sync(staged)
    storage.write(staged / COMMITTED, b"")
    if not storage.is_remote(path):
        _rename(staged, path)
        storage.retrying(lambda: storage.sync_folder(path.parent.parent), path)


def _sync(path: Path) -> None:
    """fsync of all but TensorStore's data, which it syncs itself.

    A file's is not retried: Linux may drop the pages that it could not write, and then report success.
    """
    if storage.is_dir(path):
        for name in storage.sizes(path):
            if name != "d" and not name.startswith("ocdbt.process_"):
                _sync(path / name)
        storage.retrying(lambda: storage.sync_folder(path), path)
    else:
        with storage.retrying(lambda: path.open("rb"), path) as file:
            os.fsync(file)


def abandon(staged: Path) -> None:
    """Frees the space of a failed save on a disk, and leaves an empty file in its place.

    A host that is late, or a TensorStore thread that nothing waits for, would make any folder that it lacks.
    Under a file, it can make none.
    """
    if storage.is_remote(staged):
        return
    for _ in range(100):  # each late write can spoil one attempt
        shutil.rmtree(staged, ignore_errors=True)
        with contextlib.suppress(OSError):
            return staged.touch(exist_ok=False)


def delete(path: Path) -> None:
    """First it stops looking complete, so that a kill or a failure leaves no damaged checkpoint."""
    with _deleting(path):
        if storage.is_remote(path):
            storage.remove([path / COMMITTED])
            storage.remove_tree(path)
        else:
            _rename(path, doomed := _temporary(path))
            _remove(doomed)


def move(path: Path, to: Path) -> None:
    """Takes one checkpoint out of its folder. If it is interrupted, one of the two places has it all."""
    if storage.sizes(to):
        raise UserError(f"{path} cannot be moved to {to}, which exists. Move or remove that first.")
    if not storage.is_remote(path):
        with failures.explained(str(path)):
            return _rename(path, to)
    for name in sorted(storage.sizes(path), key=lambda name: name == COMMITTED):
        storage.copy_tree(path / name, to / name)
    delete(path)


def failure(error: Exception, what: str, advice: str = "") -> Exception:
    """Our error for a failed change to checkpoints: a `Fault`, unless the user must mend something first."""
    if isinstance(error, UserError) and failures.classify(error) is not failures.Kind.TRANSIENT:
        return error
    text = f"{what}: {failures.cause(error)}.\n{advice}"
    if failures.is_refusal(error) or os.strerror(errno.EROFS) in failures.cause(error):
        return UserError(f"{text}Check the permissions, and that the storage is not mounted read-only.")
    return Fault(f"{text}Make room or mend the storage, and run the same command to go on.")


@contextlib.contextmanager
def _deleting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(error, f"{path} could not be deleted") from error


def _temporary(path: Path) -> Path:
    return path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{_TEMPORARY}")


def _rename(path: Path, to: Path) -> None:
    def rename() -> None:
        try:
            path.rename(to)
        except OSError as error:
            if storage.status(to) and not storage.status(path):  # NFS can lose the answer to one that worked
                return
            if error.errno not in _CANNOT_RENAME or path.parent != to.parent:
                raise
            raise UserError(
                f"The file system of {path.parent} cannot rename a folder ({error.strerror}), and a "
                "checkpoint needs that. If it is a mounted bucket, as with gcsfuse, give the bucket itself: "
                "--out gs://BUCKET/FOLDER. Otherwise give an --out on a disk or a network file system."
            ) from None

    storage.retrying(rename, path)
    for folder in {path.parent, to.parent}:
        storage.retrying(functools.partial(storage.sync_folder, folder), folder)


def _remove(path: Path) -> None:
    """A link goes, and what it points to stays."""
    if storage.retrying(path.is_symlink, path) or not storage.is_dir(path):
        storage.remove([path])
    else:
        storage.remove_tree(path)
