"""An output folder that appears only once it is complete.

A model's token embeddings, in the text format of the word2vec program.

`llm convert` from start to end.
"""

import contextlib
import dataclasses
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llm import failures, lock, storage
from llm.convert import exporting, files, importing, verify
from llm.convert.files import CONFIG, UNFINISHED, Progress, write_converted
from llm.convert.opening import is_hugging_face, open_model
from llm.convert.stored import TABLE, StoredModel, Weight
from llm.errors import Mismatch, UserError
from llm.outputs import new_file
from llm.tokenizer import HOW_TO_GET_ONE

log = logging.getLogger(__name__)


_FILES, _LOCK = "files", ".lock"


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields a folder inside `out`, whose files move up at the end. A failure leaves `out` as it was."""
    stage, new = out / UNFINISHED, storage.status(out) is None
    if not new and not (storage.is_dir(out) and _holds_only_a_stage(out)):
        raise UserError(f"{out} already exists. Choose another --out, or remove it first.")
    new_stage = storage.status(stage) is None
    try:
        storage.make_folder(stage)
        busy = f"Another process is writing {out}. Wait for it, or choose another --out."
        with lock.acquire(stage / _LOCK, busy):
            try:
                storage.remove_tree(stage / _FILES)  # of a conversion that was killed
                storage.make_folder(stage / _FILES)
                yield stage / _FILES
                _publish(stage / _FILES, out)
            finally:
                with contextlib.suppress(OSError):
                    storage.remove_tree(stage / _FILES)
                    storage.remove([stage / _LOCK])
    except OSError:
        if new_stage:  # the disk may have had no room even for the lock
            shutil.rmtree(stage, ignore_errors=True)
        raise
    finally:
        with contextlib.suppress(OSError):  # only now, as NFS keeps a name for a deleted file that is open
            stage.rmdir()
        if new:
            with contextlib.suppress(OSError):  # it is not empty after a success
                out.rmdir()


def _holds_only_a_stage(out: Path) -> bool:
    """A user's own folder may have the stage's name."""
    names, stage = os.listdir(out), out / UNFINISHED
    if names != [UNFINISHED] or stage.is_symlink() or not storage.is_dir(stage):
        return not names
    return all(name == _FILES or name.startswith((_LOCK, f".{_LOCK}")) for name in os.listdir(stage))


def _publish(files: Path, out: Path) -> None:
    """The config moves last, since it makes the folder a model."""
    for path in filter(storage.is_file, files.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
    names, moved = sorted(os.listdir(files), key=lambda name: name == CONFIG), []
    if taken := set(names) & set(os.listdir(out)):
        raise UserError(f"{out / min(taken)} appeared during the conversion. Choose another --out.")
    try:
        for name in names:
            moved.append((files / name).rename(out / name))
        storage.sync_folder(out)
    except BaseException:
        for path in reversed(moved):  # they would block the next attempt
            if storage.is_dir(path):
                storage.remove_tree(path)
            else:
                storage.remove([path])
        raise


def spellings(pieces: Sequence[str]) -> Iterator[str]:
    """A space would end a word, and a line break its line. Readers drop all but the first of equal words."""
    seen = {""}
    for piece in pieces:
        word = "".join(c if c.isprintable() and c != " " else f"<U+{ord(c):04X}>" for c in piece)
        while word in seen:
            word += "_"
        seen.add(word)
        yield word


def write_vectors(model: StoredModel, path: Path, progress: Progress) -> None:
    """A line for each of the tokenizer's ids, in order. The file appears once it is whole."""
    if not model.tokenizer:
        raise UserError(f"{model.name} holds no tokenizer, so its vectors have no words. {HOW_TO_GET_ONE}")
    table_VD = next(model.weights[TABLE].parts())[: model.tokenizer.vocab_size]
    line = "%s" + " %.9g" * table_VD.shape[1] + "\n"  # nine digits give a float32 back exactly
    words = spellings(model.tokenizer.vocabulary())
    written = False
    try:
        with storage.replacing(path) as file:
            file.write(b"%d %d\n" % table_VD.shape)
            for done, (row, word) in enumerate(zip(table_VD, words, strict=False), 1):
                file.write((line % (word, *row.astype(np.float32).tolist())).encode())
                progress(done * row.nbytes, table_VD.nbytes)
            if os.path.lexists(path):
                raise UserError(f"{path} exists. Remove it, or give --out another name.")
            written = True
    except OSError:
        if written:  # it may have its name without being durable, and would block the next attempt
            storage.remove([path])
        raise


class Options(NamedTuple):
    to: str
    dtype: str | None = None
    shard_bytes: int = 5 * 10**9
    verify: bool = False


def convert(
    model: StoredModel, out: Path, options: Options, progress: files.Progress = lambda done, total: None
) -> verify.Report | None:
    """Leaves `out` complete, or as it was, so a passing fault can start it again."""
    with failures.explained(str(out)):
        return failures.retrying(lambda: _convert(model, out, options, progress), str(out))


def _convert(
    model: StoredModel, out: Path, options: Options, progress: files.Progress
) -> verify.Report | None:
    if options.to == "word2vec":
        if options.verify:
            raise UserError("--verify compares with transformers, which does not read --to word2vec.")
        write_vectors(_cast(model, options.dtype), new_file(str(out), "--out"), progress)
        return None
    if options.verify:
        if options.to != "hf" and not is_hugging_face(model):
            raise UserError(
                "--verify compares with transformers, so it needs --to hf or a Hugging Face model."
            )
        verify.check_installed()
    export = exporting.plan(model) if options.to == "hf" else None
    if model.tokenizer is None:
        log.warning("%s holds no tokenizer that we can read. %s", model.name, HOW_TO_GET_ONE)
    for inner in model.folder.glob(f"*/{files.CONFIG}") if is_hugging_face(model) else ():
        log.warning(
            "The subfolder %s is left out. If it holds a model, convert that by itself.", inner.parent.name
        )
    with staged(out) as folder:
        if export:
            report = _export(export, folder, options, progress)
        else:
            write_converted(_cast(model, options.dtype), folder, options.shard_bytes, progress)
            report = None
            if options.verify:
                name = exporting.plan(model).class_name
                report = verify.compare(open_model(folder), model.folder, name, rounding=options.dtype)
        # An imported tokenizer's files are only copied, so a difference in ids is not of our making.
        if report and not (report.agrees and (report.same_ids is not False or model.description.origin)):
            raise Mismatch(f"The two implementations disagree, so nothing was written.\n{report}")
    return report


def _export(
    export: exporting.Export, folder: Path, options: Options, progress: files.Progress
) -> verify.Report | None:
    source, export = export.model, export.rewritten()
    export = export._replace(model=_cast(export.model, options.dtype))
    if generator := exporting.generator(source):
        try:
            inner = exporting.plan(generator, export.architecture)
        except UserError as error:
            log.warning("The generator is left out. %s", error)
        else:
            (folder / exporting.GENERATOR).mkdir()
            _export(inner, folder / exporting.GENERATOR, options._replace(verify=False), progress)
            log.info("The generator is a model of its own, in the subfolder %s.", exporting.GENERATOR)
    exporting.write(export, folder, options.shard_bytes, progress)
    log.info("For transformers, it is a %s.", export.class_name)
    if not options.verify:
        return None
    # Rounding moves the logits by more than a mistake might, so then both sides get the rounded weights.
    rounded = any(weight.dtype.itemsize < 4 for weight in export.model.weights.values())
    return verify.compare(export.model if rounded else source, folder, export.class_name)


def _cast(model: StoredModel, name: str | None) -> StoredModel:
    if name is None:
        return model

    def cast(key: str, weight: Weight) -> Weight:
        def rounded(x: np.ndarray) -> np.ndarray:
            try:
                with np.errstate(over="raise"):
                    return x.astype(name, copy=False)
            except FloatingPointError:
                raise UserError(
                    f"{key} has values that are too large for {name}. Use --dtype bfloat16."
                ) from None

        return weight.map(rounded, dtype=np.dtype(name))

    # A second copy of a tied weight must stay equal to the first.
    carried = {
        key: x if importing.UNREAD.fullmatch(key) else cast(key, x) for key, x in model.carried.items()
    }
    weights = {key: cast(key, weight) for key, weight in model.weights.items()}
    return dataclasses.replace(model.changed(weights), carried=carried)
