"""`llm data curate` from start to end: the checks, the phases in order, and the report."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llm import failures
from llm.curation import dedup, filters, phases, report
from llm.curation import job as curation_job
from llm.curation.config import Settings
from llm.curation.dedup import BUCKETS, TestIndex
from llm.curation.executors import Executor, Phase
from llm.curation.job import Job, allow_changes, check_apart, is_written
from llm.errors import UserError, expand_home, local_path
from llm.readers.base import BadRecord, File, Input, Options, ReadStats
from llm.readers.inputs import open_inputs
from llm.readers.parts import Plan


@dataclasses.dataclass(frozen=True)
class Sources:
    """All but the `inputs` may end in #FIELD, or in several with commas."""

    inputs: Sequence[str]
    options: Options = dataclasses.field(default_factory=Options)
    good: Sequence[str] = ()
    against: Sequence[str] = ()
    test_sets: Sequence[str] = ()
    skip_bad: bool = False


def curate(
    sources: Sources,
    settings: Settings,
    location: str,
    executor: Executor,
    progress: Callable[[str], None] = lambda text: None,
    part_bytes: int | None = None,
) -> dict[str, Any]:
    """Starts or resumes, and gives the report."""
    out = Path(os.path.abspath(local_path(location)))
    settings, not_run = _runnable(settings, sources)
    others = [*sources.good, *sources.against, *sources.test_sets]
    check_apart(out, [*sources.inputs, *(_split(name)[0] for name in others)])
    executor.check(out / "work")

    corpora = {"input": _inputs(sources.inputs, sources.options)}
    for corpus, names in (("good", sources.good), ("against", sources.against)):
        if names:
            corpora[corpus] = [
                each for name in names for field in _open(name, sources.options) for each in field
            ]
    test_sets = [_open(name, Options(encoding=sources.options.encoding), False) for name in sources.test_sets]
    plans = {corpus: Plan(inputs, part_bytes) for corpus, inputs in corpora.items()}
    job = Job(settings, plans, out / "work", sources.options.text_field, sources.skip_bad)
    identity = {
        "settings": settings.model_dump(mode="json"),
        "inputs": _stamp(corpora["input"]),
        "--good": _stamp(corpora.get("good", ())),
        "--against": _stamp(corpora.get("against", ())),
        "--test-set": _stamp(each for fields in test_sets for field in fields for each in field),
    }
    with curation_job.claim(out, identity):
        if not is_written(out):
            try:
                if test_sets and not (job.work / "tests.json").exists():
                    _index(job, dict(zip(map(failures.redacted, sources.test_sets), test_sets, strict=True)))
                _run_phases(job, executor, progress)
                report.save(job, not_run)
            except UserError:
                allow_changes(out)
                raise
        return curation_job.publish(out)


def _runnable(settings: Settings, sources: Sources) -> tuple[Settings, dict[str, str]]:
    """Without the stages that have nothing to work on, and the reason for each."""
    if settings.language:
        filters.check_languages(settings.language)
    if settings.classifier and not sources.good:
        raise UserError(
            "The classifier learns from text of the kind that you want. Give some with --good, such as books "
            "and Wikipedia, or do without it: --set classifier=off"
        )
    for flag, given, stages in (
        ("--good", sources.good, ["classifier"]),
        ("--against", sources.against, ["near_duplicates", "exact_duplicates"]),
        ("--test-set", sources.test_sets, ["test_overlap", "decontamination"]),
    ):
        if given and not any(getattr(settings, stage) for stage in stages):
            raise UserError(
                f"No stage that is on would use {flag}. Leave it out, or add --set {stages[0]}=on."
            )
    idle = [name for name in ("test_overlap", "decontamination") if getattr(settings, name)]
    not_run = {} if sources.test_sets else dict.fromkeys(idle, "no --test-set")
    return settings.replace(**dict.fromkeys(not_run)), not_run


def _split(name: str) -> tuple[str, Sequence[str | None]]:
    path, mark, fields = name.rpartition("#")
    return (
        (path, fields.split(","))
        if mark and "/" not in fields and not os.path.exists(expand_home(name))
        else (name, [None])
    )


def _inputs(names: Sequence[str], options: Options, training: bool = True) -> list[Input]:
    inputs = open_inputs(names, dataclasses.replace(options, all_fields=True), training=training)
    for each in inputs:
        if isinstance(each, File) and each.source.pipe:
            raise UserError(f"{each.name} is a pipe, and curation reads twice. Save it to a file first.")
    return inputs


def _open(name: str, options: Options, training: bool = True) -> list[list[Input]]:
    """Once for each field."""
    path, fields = _split(name)
    opened = [_inputs([path], dataclasses.replace(options, text_field=field), training) for field in fields]
    try:
        for first in (record for inputs in opened for record in itertools.islice(inputs[0].records(), 1)):
            with contextlib.suppress(BadRecord):  # it is counted or reported in its turn
                first.load()
    except UserError as error:
        raise UserError(str(error).replace("--text-field", f"{path}#FIELD")) from None
    return opened


def _stamp(inputs: Iterable[Input]) -> str:
    return hashlib.sha256(json.dumps([each.stamp for each in inputs]).encode()).hexdigest()


def _index(job: Job, test_sets: dict[str, list[list[Input]]]) -> None:
    rules = job.settings.test_overlap or job.settings.decontamination
    assert rules
    tally, found = ReadStats(job.skip_bad), {name: {"examples": 0, "short": 0} for name in test_sets}

    def passages() -> Iterator[np.ndarray]:
        for name, fields in test_sets.items():
            columns = ((tally.load(r) for each in inputs for r in each.records()) for inputs in fields)
            for row in zip(*columns, strict=True):
                documents = list(filter(None, row))
                whole = "\n".join(document.text for document in documents)
                if not len(hashed := dedup.hashed(whole)):
                    continue
                plain = not documents[0].fields
                texts = dedup.passages(whole) if plain else {each.text for each in documents}
                parts = {text: dedup.hashed(text) for text in texts - {whole}} | {whole: hashed}
                yield from parts.values()
                for text in whole.splitlines() if plain else [whole]:
                    found[name]["examples"] += len(parts[text]) > 0
                    found[name]["short"] += 0 < len(parts[text]) < rules.shortest
            if not found[name]["examples"]:
                raise UserError(f"The test set {name} has no text. Check the name, or leave it out.")

    for name, array in TestIndex.build(passages(), rules)._asdict().items():
        job.save(f"tests/{name}.npy", array)
    job.save("tests.json", {"sets": found, "tally": dataclasses.asdict(tally)})


def _run_phases(job: Job, executor: Executor, progress: Callable[[str], None]) -> None:
    def parts(*corpora: str) -> int:
        return sum(job.plans[corpus].expected_parts for corpus in corpora if corpus in job.plans)

    def run(phase: Phase, doing: str, pieces: int, tasks: int | None = None) -> None:
        def tick() -> None:
            done = len(list((job.work / phase.__name__).glob("*.json")))
            progress(f"{doing}: {done} of {max(done, pieces)}" if pieces > 1 else doing)

        if not (job.work / (mark := f"{phase.__name__}.done")).exists():
            executor.run(phase, job, tasks or pieces, tick)
            job.save(mark, True)

    if job.settings.classifier:
        run(phases.sample, "Sampling parts", parts("input", "good"))
        run(phases.train, "Training the classifier", 1)
    run(phases.judge, "Filtering parts", parts("input", "against"))
    run(
        phases.pair,
        "Comparing hashes",
        BUCKETS,
        min(BUCKETS, parts("input", "against")),
    )
    run(phases.settle, "Choosing among duplicates", 1)
    run(phases.write, "Writing parts", parts("input"))
