"""A run folder, on a disk or in a bucket. Only the lead calls what writes here."""

import contextlib
import fnmatch
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from llm import hosts, lock, storage
from llm.checkpoint_files import saved_steps
from llm.data.stream import open_corpora, sizes
from llm.errors import UserError, check_format
from llm.experiment import record_file
from llm.experiment.course import History
from llm.experiment.inputs import Opened
from llm.experiment.recipe import RECIPE_FILE, Recipe, without_secrets
from llm.experiment.record import FORMAT, Chosen, Record, Start, commit, versions

RECORD = "run.json"
CHECKPOINTS = "checkpoints"
SET_ASIDE = "set-aside"
MODEL = "model.json"  # of a fine-tuning run: what its weights are
ORIGIN = "origin"  # the tokenizer files of the imported model that a run began from


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoints = folder / CHECKPOINTS
        if not is_run(folder):
            raise UserError(f"{folder} is not a run folder (no {RECORD}). Give the --out of `llm train`.")
        text = storage.read(folder / RECORD)
        try:
            stored = json.loads(text)
            check_format(stored["format"], FORMAT, f"The run {folder}")
            self.record = record_file.load(stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{folder / RECORD} is damaged; restore it from a copy. {error}") from None
        self.recipe = self.record.starts[-1].recipe

    @functools.cached_property
    def local(self) -> Path:
        """A folder on this machine with the record, the recipe and the tokenizer."""
        return storage.local_folder(self.folder, ["*.json", RECIPE_FILE, self.record.tokenizer])

    @property
    def rewinds(self) -> int:
        return sum(bool(start.skipped_through) for start in self.record.starts)

    def has_saved(self) -> bool:
        """Ever, even if its checkpoints are gone. A run that has not starts again, from `init_from`."""
        return bool(self.record.saved or self.record.starts[-1].step or saved_steps(self.checkpoints))

    def milestones(self) -> set[int]:
        """A milestone stays one, even if a later start leaves `keep_every` out."""
        return {every for start in self.record.starts if (every := start.recipe.checkpoint.keep_every)}

    def keep(self, step: int) -> int:
        """The largest `checkpoint.keep` that the run has had since it saved `step`."""
        largest = 0
        for start in reversed(self.record.starts):
            largest = max(largest, start.recipe.checkpoint.keep)
            if start.step < step:
                break
        return largest

    def continued_by(self, recipe: Recipe) -> Recipe:
        """The recipe, with this run's ramp granularity, dropout generator and `keep` where it sets none."""
        train, saving = recipe.train, recipe.checkpoint
        for start in reversed(self.record.starts):
            train = train.following(start.recipe.train)
        if "keep" not in saving.model_fields_set:
            saving = saving.replace(keep=self.recipe.checkpoint.keep)
        return recipe.replace(train=train, checkpoint=saving)

    def update(self, **changes: Any) -> None:
        """Changes fields of `run.json`."""
        record = self.record.model_copy(update=changes)
        if record != self.record:
            _write_record(self.folder, record)
            self.record = record

    def history(self, now: Recipe) -> History:
        for start in self.record.starts:
            if start.recipe.data.temperature and not start.sizes:  # from format 1; the next start stores them
                start.sizes = sizes(open_corpora(self.located(start, now).data))
        return History(self.record.starts)

    def located(self, start: Start, now: Recipe) -> Recipe:
        """A start's recipe, with its corpora and tokenizer where they were last seen."""
        paths: dict[str, str | None] = {}
        for later in self.record.starts:
            corpora = later.recipe.data.corpora
            paths |= {name: corpora[name].path for name, _ in later.corpora.items() & start.corpora.items()}
        for name, entry in now.data.corpora.items():
            if self.record.starts[-1].corpora.get(name) in (None, start.corpora.get(name)):
                paths[name] = entry.path
        corpora = {name: entry.replace(path=paths[name]) for name, entry in start.recipe.data.corpora.items()}
        return start.recipe.replace(tokenizer=now.tokenizer, data=start.recipe.data.replace(corpora=corpora))


def is_run(folder: Path) -> bool:
    return RECORD in storage.sizes(folder)


def find_run(location: str) -> Run | None:
    """The run that a RECIPE or MODEL argument names, if it is one."""
    folder = storage.resolve(location)
    return Run(folder) if is_run(folder) else None


def writable(out: str | os.PathLike[str]) -> Path:
    """Refuses an `--out` that is not new, empty or a run."""
    if str(out).startswith("s3://"):
        raise UserError(f"{out}: Orbax cannot save to S3. Keep the run on a shared file system, or on gs://.")
    folder = storage.resolve(out)
    if not is_run(folder):
        names = storage.sizes(folder).keys() - lock.NAMES
        if names - set(fnmatch.filter(names, f".{RECORD}.*")) or (
            not storage.is_remote(folder) and storage.is_file(folder)
        ):
            raise UserError(f"{folder} exists and is not a run folder. Choose another --out.")
    return folder


def claim(folder: Path) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Makes this process the folder's only trainer."""
    return lock.holding(
        folder, f"Another `llm train` is running on {folder}. Stop it, or choose another --out."
    )


def record_start(
    folder: Path,
    earlier: Run | None,
    inputs: Opened,
    step: int,
    devices: str,
    skipped_through: int | None = None,
    store: Callable[[Path], None] = lambda folder: None,
    chosen: Chosen | None = None,
    pretrained: str | None = None,
) -> Run:
    """Notes that training is about to go on from `step`. `store` writes more files for a new run."""
    tokenizer = inputs.tokenizer
    recipe = without_secrets(inputs.recipe)
    if not recipe.finetune:
        recipe = recipe.replace(tokenizer=tokenizer.stored_name)
    start = Start(
        step=step,
        skipped_through=skipped_through,
        time=time.time(),
        recipe=recipe,
        chosen=chosen,
        pretrained=pretrained,
        corpora=inputs.digests,
        sizes=inputs.sizes,
        devices=devices,
        hosts=hosts.count(),
        versions=versions(),
        commit=commit(),
    )
    starts = [*earlier.record.starts, start] if earlier and step else [start]
    healthy = earlier.record.healthy if earlier and step else None
    record = Record(
        tokenizer=tokenizer.stored_name,
        fingerprint=tokenizer.fingerprint,
        inherited=inputs.inherited,
        saved=step,
        healthy=healthy and min(healthy, step),
        starts=starts,
    )
    _write_record(folder, record)
    settings = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    storage.write(folder / RECIPE_FILE, settings.encode())
    if step == 0:
        if storage.sizes(folder / ORIGIN):  # of an earlier start, which saved nothing
            storage.remove_tree(folder / ORIGIN)
        with tempfile.TemporaryDirectory() as staged:
            tokenizer.save(Path(staged))
            store(Path(staged))
            for path in sorted(Path(staged).rglob("*")):
                if path.is_file():
                    storage.write(folder / str(path.relative_to(staged)), path.read_bytes())
                else:
                    storage.make_folder(folder / str(path.relative_to(staged)))
    return Run(folder)


def _write_record(folder: Path, record: Record) -> None:
    storage.write(folder / RECORD, record_file.dump(record))
