"""The work of a task in each phase. The phases between `judge` and `write` never see the text."""

import array
import collections
import contextlib
import dataclasses
import gzip
import heapq
import json
import resource
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
import pydantic_core

from llm.curation import dedup, filters
from llm.curation import filters as curation_filters
from llm.curation.config import STAGES
from llm.curation.dedup import BUCKETS, Clusters, Keys, TestIndex, find_pairs, read_pairs
from llm.curation.filters import WINDOW, Filters, train_classifier
from llm.curation.job import Job, Place
from llm.errors import UserError
from llm.readers.base import Document, ReadStats, Record
from llm.readers.fields import find_key

# A part's verdicts are an array of places in this list, one for each record.
VERDICTS = ["kept", "skipped", *(rule for rules in STAGES.values() for rule in rules)]
_KEPT = 0
SAMPLES, _SAMPLE_CHARACTERS = 3, 400


def _load(record: Record, tally: ReadStats) -> Document | None:
    """None if it is skipped. Unlike `ReadStats.load` it gives empty documents, which belong in removed/."""
    skipped = tally.skipped
    return tally.load(record) or (None if tally.skipped > skipped else record.load())


def _test_index(job: Job) -> TestIndex:
    return TestIndex(*(job.load(f"tests/{name}.npy") for name in TestIndex._fields))


def sample(job: Job, rank: int, tasks: int) -> None:
    """Gives each document a random ticket, and saves a window of the text of those with the lowest."""
    assert job.settings.classifier
    wanted = job.settings.classifier.sample
    for purpose, corpus in enumerate(("input", "good")):
        # More than a part's share, in case its documents are shorter than the others'.
        most = min(wanted, -(-4 * wanted // job.plans[corpus].expected_parts))
        for place, part in job.parts("sample", corpus, rank, tasks):
            generator, tally = job.generator(place, 1 + purpose), ReadStats(job.skip_bad)
            chosen: list[tuple[float, int, str]] = []
            for record in part:
                ticket, where = generator.random(2)
                if (document := tally.load(record)) and (text := document.text.strip()):
                    start = int(where * max(0, len(text) - WINDOW))
                    window = text[start : start + WINDOW]
                    heapq.heappush(chosen, (-ticket, filters.fold(document.text), window))
                    if len(chosen) > most:
                        heapq.heappop(chosen)
            job.finish("sample", place, part, chosen=chosen, tally=dataclasses.asdict(tally))


def train(job: Job, rank: int, tasks: int) -> None:
    assert job.settings.classifier
    samples = []
    for corpus, flag in (("good", "--good"), ("input", "The input")):
        chosen = (tuple(each) for _, result in job.results("sample", corpus) for each in result["chosen"])
        samples.append([each[1:] for each in heapq.nlargest(job.settings.classifier.sample, chosen)])
        if len(samples[-1]) < 10 or len({fold for fold, _ in samples[-1]}) < 2:
            raise UserError(
                f"{flag} has too few distinct documents for the classifier ({len(samples[-1])} sampled). "
                "For text files, see --split. To do without it, add --set classifier=off."
            )
    models, accuracy = train_classifier(*samples)
    job.save("classifier.npy", models)
    job.save(
        "classifier.json", {"good": len(samples[0]), "raw": len(samples[1]), "held_out_accuracy": accuracy}
    )


def judge(job: Job, rank: int, tasks: int) -> None:
    """Applies the rules that need no other document, and notes what the others need of those that pass."""
    settings = job.settings
    filters = Filters(settings)
    models = job.load("classifier.npy") if settings.classifier else np.empty(0)
    index = _test_index(job) if settings.test_overlap or settings.decontamination else None
    for corpus in ("input", "against"):
        for place, part in job.parts("judge", corpus, rank, tasks):
            generator, tally, keys = job.generator(place, 0), ReadStats(job.skip_bad), Keys(settings)
            verdicts, matches = bytearray(), array.array("q")
            for number, record in enumerate(part):
                rule: str | None = None
                text = document.text if (document := _load(record, tally)) else ""
                if not document:
                    rule = "skipped"
                elif corpus == "against":
                    rule = "too_large" if len(text) > settings.max_characters else None
                elif not (rule := filters.broken_rule(text)) and (keep := settings.classifier):
                    kept = curation_filters.keeps(
                        curation_filters.score(models, text), keep.pareto_shape, generator
                    )
                    rule = None if kept else "classifier"
                hashed = dedup.hashed("" if rule else text)
                if index and len(hashed) and corpus == "input":
                    if overlap := settings.test_overlap:
                        rule = "test_overlap" if index.overlap(hashed) > overlap.threshold else None
                    else:
                        for gram in np.unique(index.find(hashed)[1]):
                            matches.extend((number, gram))
                if not rule:
                    keys.add(number, text, hashed)
                verdicts.append(VERDICTS.index(rule or "kept"))
            for name, data in keys.files(job.number(place)):
                with job.create(f"keys/{name}") as file:
                    file.write(data)
            job.save(f"judge/{place}.npy", np.frombuffer(verdicts, np.uint8))
            job.save(f"matches/{place}.npy", np.array(matches, np.int64).reshape(-1, 2))
            large = verdicts.count(VERDICTS.index("too_large"))
            job.finish(
                "judge", place, part, records=len(verdicts), too_large=large, tally=dataclasses.asdict(tally)
            )


def pair(job: Job, rank: int, tasks: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS has no hard limit, and refuses that as the soft one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # The merge opens a file for each part.
    for bucket in range(rank, BUCKETS, tasks):
        if not (job.work / f"pair/{bucket}.json").exists():
            find_pairs(job.work / "keys", job.work / "pairs", bucket)
            job.save(f"pair/{bucket}.json", True)


def settle(job: Job, rank: int, tasks: int) -> None:
    """Keeps one document of each cluster, and counts the survivors that have each test n-gram."""
    numbers: dict[Place, range] = {}
    total = 0
    for corpus in ("against", "input"):
        others = total
        for place, result in job.results("judge", corpus):
            numbers[place] = range(total, total := total + result["records"])
    starts = np.zeros(max(map(job.number, numbers)) + 1, np.int64)
    starts[list(map(job.number, numbers))] = [each.start for each in numbers.values()]
    clusters = Clusters(job.work / "clusters", total, job.settings.seed, others)
    ours = {place: each for place, each in numbers.items() if place.corpus == "input"}

    for source, rule, buckets in (
        ("judge", "exact_duplicate", [0]),
        ("settle", "near_duplicate", range(1, BUCKETS)),
    ):
        for bucket in buckets:
            for pairs in read_pairs(job.work / "pairs", bucket, starts):
                clusters.join(pairs)
        for place, each in ours.items():
            verdicts, documents = (
                np.array(job.load(f"{source}/{place}.npy")),
                np.arange(each.start, each.stop),
            )
            roots = clusters.roots(documents)
            verdicts[(roots != documents) & (verdicts == _KEPT)] = VERDICTS.index(rule)
            verdicts[roots < others] = VERDICTS.index("in_other_corpus")
            job.save(f"settle/{place}.npy", verdicts)

    if rules := job.settings.decontamination:
        counts = np.zeros(len(_test_index(job).grams), np.int64)
        for place in ours:
            documents, grams = job.load(f"matches/{place}.npy").T
            np.add.at(counts, grams[job.load(f"settle/{place}.npy")[documents] == _KEPT], 1)
        job.save("common.npy", counts > (rules.max_documents or np.inf))


def _without(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The record but for its text, where what is cut would otherwise live on."""
    if (key := find_key(fields, name)) is not None:
        return {other: value for other, value in fields.items() if other != key}
    first, _, rest = name.partition(".")
    if (key := find_key(fields, first)) is not None and isinstance(fields[key], Mapping):
        return {**fields, key: _without(fields[key], rest)}
    return dict(fields) if len(fields) > 1 else {}  # a lone field is the text, whatever its name


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return pydantic_core.to_jsonable_python(value, bytes_mode="base64", fallback=str)


def _line(fields: Mapping[str, Any], **ours: Any) -> bytes:
    """A field of the user's that has the name of one of ours gets an underscore."""
    record = dict(ours)
    for name, value in fields.items():
        key = name
        while key in record or (key != name and key in fields):
            key = f"_{key}"
        record[key] = value
    return json.dumps(record, ensure_ascii=False, default=_plain).encode("utf-8", "backslashreplace") + b"\n"


@contextlib.contextmanager
def _output(job: Job, name: str) -> Iterator[IO[bytes] | gzip.GzipFile]:
    with job.create(name) as file:
        with gzip.GzipFile("", "wb", 4, file, mtime=0) as packed:
            yield packed
            empty = not packed.tell()
        if empty:
            file.truncate(0)


def write(job: Job, rank: int, tasks: int) -> None:
    """Reads the input again, and sends each document to kept/ or removed/."""
    rules = job.settings.decontamination
    if rules:
        index, common = _test_index(job), job.load("common.npy")
    for place, part in job.parts("write", "input", rank, tasks):
        verdicts, tally = job.load(f"settle/{place}.npy"), ReadStats(job.skip_bad)
        matched = set(job.load(f"matches/{place}.npy")[:, 0].tolist())
        counts: collections.Counter[str] = collections.Counter()
        samples: dict[str, list[str]] = collections.defaultdict(list)
        name = f"{place.group:06d}-{place.stretch:06d}.jsonl.gz"
        with _output(job, f"kept/{name}") as kept, _output(job, f"removed/{name}") as removed:
            for number, record in enumerate(part):
                document = _load(record, tally)
                if number >= len(verdicts) or (document is None) != (VERDICTS[verdicts[number]] == "skipped"):
                    raise UserError("An input changed while it was being curated. Run the command again.")
                if document is None:
                    continue
                text, fields = document.text, _without(document.fields, job.text_field or "text")
                verdict = VERDICTS[verdicts[number]]
                if rules and verdict == "kept" and number in matched:
                    found, places = index.find(dedup.hashed(text))
                    if len(found := found[~common[places]]):
                        pieces, rule = dedup.cut(text, found, rules)
                        verdict = rule or "cut"
                if verdict == "kept":
                    kept.write(_line(fields, text=text))
                elif verdict == "cut":
                    kept.writelines(_line(fields, text=piece, piece=n) for n, piece in enumerate(pieces, 1))
                    counts.update(pieces=len(pieces), characters=len(text) - sum(map(len, pieces)))
                else:
                    removed.write(_line(fields, rule=verdict, text=text))
                counts[verdict] += 1
                if len(samples[verdict]) < SAMPLES:
                    samples[verdict].append(text[:_SAMPLE_CHARACTERS])
        job.finish("write", place, part, counts=counts, samples=samples)
