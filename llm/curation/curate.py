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
from llm.curation.config import CurationConfig
from llm.curation.executors import Executor, Phase
from llm.curation.job import (
    CurationJob,
    allow_changes,
    check_outside_inputs,
    claim_output,
    has_report,
    publish,
)
from llm.errors import UserError
from llm.readers.base import BadRecord, Input, ReadOptions, ReadStats, is_pipe
from llm.readers.inputs import open_inputs
from llm.readers.parts import Partition
from llm.storage import expand_home, local_path

_ByField = list[list[Input]]
"""The same files, opened once for each field that was named."""


@dataclasses.dataclass(frozen=True)
class CurationInputs:
    """Names as on the command line. All but the `inputs` may end in #FIELD, or in several with commas."""

    inputs: Sequence[str]
    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    good: Sequence[str] = ()
    against: Sequence[str] = ()
    test_sets: Sequence[str] = ()
    skip_bad: bool = False


def run_curation(
    given: CurationInputs,
    settings: CurationConfig,
    location: str,
    executor: Executor,
    progress: Callable[[str], None] = lambda text: None,
    part_bytes: int | None = None,
) -> dict[str, Any]:
    """Starts or resumes, and returns the report."""
    out = Path(os.path.abspath(local_path(location)))
    settings, not_run = _runnable_stages(settings, given)
    others = [_split_fields(name)[0] for name in (*given.good, *given.against, *given.test_sets)]
    check_outside_inputs(out, [*given.inputs, *others])
    executor.check(out / "work")

    corpora = {"input": _open(given.inputs, given.options)}
    for corpus, names in (("good", given.good), ("against", given.against)):
        if names:
            corpora[corpus] = _flatten(_open_fields(name, given.options) for name in names)
    test_options = ReadOptions(encoding=given.options.encoding)
    test_sets = [_open_fields(name, test_options, training=False) for name in given.test_sets]
    partitions = {corpus: Partition(inputs, part_bytes) for corpus, inputs in corpora.items()}
    job = CurationJob(settings, partitions, out / "work", given.options.text_field, given.skip_bad)
    identity = {
        "settings": settings.model_dump(mode="json"),
        "inputs": _stamp(corpora["input"]),
        "--good": _stamp(corpora.get("good", ())),
        "--against": _stamp(corpora.get("against", ())),
        "--test-set": _stamp(_flatten(test_sets)),
    }
    with claim_output(out, identity):
        if not has_report(out):
            try:
                if test_sets and not (job.work / "tests.json").exists():
                    shown_names = map(failures.redacted, given.test_sets)
                    _index_test_sets(job, dict(zip(shown_names, test_sets, strict=True)))
                _run_phases(job, executor, progress)
                report.save(job, not_run)
            except UserError:
                allow_changes(out)
                raise
        return publish(out)


def _run_phases(job: CurationJob, executor: Executor, progress: Callable[[str], None]) -> None:
    def parts(*corpora: str) -> int:
        return sum(job.partitions[corpus].expected_parts for corpus in corpora if corpus in job.partitions)

    def run(name: str, phase: Phase, label: str, units: int = 1, max_tasks: int | None = None) -> None:
        def show_progress() -> None:
            done = len(list((job.work / name).glob("*.json")))
            progress(f"{label}: {done} of {max(done, units)}" if units > 1 else label)

        if not (job.work / f"{name}.done").exists():
            executor.run(phase, job, max_tasks or units, show_progress)
            job.save(f"{name}.done", True)

    if job.settings.classifier:
        run(phases.SAMPLE, phases.sample_documents, "Sampling parts", parts("input", "good"))
        run(phases.TRAIN, phases.train_classifier, "Training the classifier")
    filtered = parts("input", "against")
    run(phases.FILTER, phases.filter_documents, "Filtering parts", filtered)
    run(phases.PAIR, phases.pair_duplicates, "Comparing hashes", dedup.BUCKETS, min(dedup.BUCKETS, filtered))
    run(phases.CLUSTER, phases.cluster_duplicates, "Choosing among duplicates")
    run(phases.WRITE, phases.write_documents, "Writing parts", parts("input"))


def _runnable_stages(
    settings: CurationConfig, given: CurationInputs
) -> tuple[CurationConfig, dict[str, str]]:
    """The settings without the stages that have nothing to work on, and the reason for each of those."""
    if settings.language:
        filters.check_languages(settings.language)
    if settings.classifier and not given.good:
        raise UserError(
            "The classifier learns from text of the kind that you want. Give some with --good, such as books "
            "and Wikipedia, or do without it: --set classifier=off"
        )
    for flag, names, stages in (
        ("--good", given.good, ["classifier"]),
        ("--against", given.against, ["near_duplicates", "exact_duplicates"]),
        ("--test-set", given.test_sets, ["test_overlap", "decontamination"]),
    ):
        if names and not any(getattr(settings, stage) for stage in stages):
            raise UserError(
                f"No stage that is on would use {flag}. Leave it out, or add --set {stages[0]}=on."
            )
    if given.test_sets:
        return settings, {}
    idle = [stage for stage in ("test_overlap", "decontamination") if getattr(settings, stage)]
    return settings.replace(**dict.fromkeys(idle)), dict.fromkeys(idle, "no --test-set")


def _open(names: Sequence[str], options: ReadOptions, training: bool = True) -> list[Input]:
    inputs = open_inputs(names, dataclasses.replace(options, all_fields=True), training=training)
    for each in inputs:
        if is_pipe(each):
            raise UserError(f"{each.name} is a pipe, and curation reads twice. Save it to a file first.")
    return inputs


def _split_fields(name: str) -> tuple[str, Sequence[str | None]]:
    """`PATH#a,b` as the path and the fields. None is the default field."""
    path, mark, fields = name.rpartition("#")
    if mark and "/" not in fields and not os.path.exists(expand_home(name)):
        return path, fields.split(",")
    return name, [None]


def _open_fields(name: str, options: ReadOptions, training: bool = True) -> _ByField:
    """It tries each field on the first record, so that an error can name #FIELD as the fix."""
    path, fields = _split_fields(name)
    by_field = [_open([path], dataclasses.replace(options, text_field=field), training) for field in fields]
    try:
        for inputs in by_field:
            for first in itertools.islice(inputs[0].records(), 1):
                with contextlib.suppress(BadRecord):  # it is counted or reported in its turn
                    first.load()
    except UserError as error:
        raise UserError(str(error).replace("--text-field", f"{path}#FIELD")) from None
    return by_field


def _flatten(opened: Iterable[_ByField]) -> list[Input]:
    return [each for by_field in opened for inputs in by_field for each in inputs]


def _stamp(inputs: Iterable[Input]) -> str:
    return hashlib.sha256(json.dumps([each.stamp for each in inputs]).encode()).hexdigest()


def _index_test_sets(job: CurationJob, test_sets: dict[str, _ByField]) -> None:
    """An example is looked for whole and field by field, and a text file by paragraph and by line too."""
    rules = job.settings.test_overlap or job.settings.decontamination
    assert rules
    stats = ReadStats(job.skip_bad)
    counts = {name: {"examples": 0, "short": 0} for name in test_sets}

    def passages(name: str) -> Iterator[np.ndarray]:
        columns = ((stats.load(r) for each in inputs for r in each.records()) for inputs in test_sets[name])
        for row in zip(*columns, strict=True):
            documents = [document for document in row if document]
            whole = "\n".join(document.text for document in documents)
            whole_words = dedup.hash_words(whole)
            if not len(whole_words):
                continue
            is_plain_text = not documents[0].fields
            texts = dedup.passages(whole) if is_plain_text else {document.text for document in documents}
            words = {text: dedup.hash_words(text) for text in texts - {whole}} | {whole: whole_words}
            yield from words.values()
            for example in whole.splitlines() if is_plain_text else [whole]:
                counts[name]["examples"] += len(words[example]) > 0
                counts[name]["short"] += 0 < len(words[example]) < rules.shortest
        if not counts[name]["examples"]:
            raise UserError(f"The test set {name} has no text. Check the name, or leave it out.")

    index = dedup.TestIndex.build(itertools.chain.from_iterable(map(passages, test_sets)), rules)
    for name, array in index._asdict().items():
        job.save(f"tests/{name}.npy", array)
    job.save("tests.json", {"sets": counts, "tally": dataclasses.asdict(stats)})
