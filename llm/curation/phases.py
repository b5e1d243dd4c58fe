"""The phases of curation, each as the work of one task among `tasks`.

A phase leaves its results in a folder of `work/`, whose name is a stored format. Only sampling, filtering and
writing read the text.
"""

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
from llm.curation.config import STAGES
from llm.curation.dedup import BUCKETS, Clusters, DuplicateKeys, TestIndex
from llm.curation.job import CurationJob, PartId
from llm.errors import UserError
from llm.readers.base import Document, LazyRecord, ReadStats
from llm.readers.fields import without_text

SAMPLE = "sample"
TRAIN = "train"
FILTER = "judge"
PAIR = "pair"
CLUSTER = "settle"
WRITE = "write"

# A part's verdicts are an array of indices into this list, one for each record.
_VERDICTS = ["kept", "skipped", *(rule for rules in STAGES.values() for rule in rules)]
_KEPT = _VERDICTS.index("kept")
REPORT_SAMPLES = 3
_REPORT_SAMPLE_CHARACTERS = 400


def sample_documents(job: CurationJob, rank: int, tasks: int) -> None:
    """Reservoir sampling for the classifier: saves a window of the documents with the lowest random keys."""
    assert job.settings.classifier
    wanted = job.settings.classifier.sample
    for purpose, corpus in enumerate(("input", "good"), 1):
        # More than a part's share, in case its documents are shorter than the others'.
        most = min(wanted, -(-4 * wanted // job.partitions[corpus].expected_parts))
        for part_id, part in job.parts_to_do(SAMPLE, corpus, rank, tasks):
            rng = job.rng(part_id, purpose)
            stats = ReadStats(job.skip_bad)
            chosen: list[tuple[float, int, str]] = []
            for record in part:
                key, position = rng.random(2)
                document = stats.load(record)
                if document and (text := document.text.strip()):
                    start = int(position * max(0, len(text) - filters.WINDOW))
                    window = text[start : start + filters.WINDOW]
                    heapq.heappush(chosen, (-key, filters.fold(document.text), window))
                    if len(chosen) > most:
                        heapq.heappop(chosen)
            job.mark_done(SAMPLE, part_id, part, chosen=chosen, tally=dataclasses.asdict(stats))


def train_classifier(job: CurationJob, rank: int, tasks: int) -> None:
    good = _training_examples(job, "good", "--good")
    raw = _training_examples(job, "input", "The input")
    models, accuracy = filters.train_classifier(good, raw)
    job.save("classifier.npy", models)
    job.save("classifier.json", {"good": len(good), "raw": len(raw), "held_out_accuracy": accuracy})


def _training_examples(job: CurationJob, corpus: str, name: str) -> list[tuple[int, str]]:
    assert job.settings.classifier
    chosen = (each for result in job.results(SAMPLE, corpus) for each in result.values["chosen"])
    examples = [(fold, text) for _, fold, text in heapq.nlargest(job.settings.classifier.sample, chosen)]
    if len(examples) < 10 or len({fold for fold, _ in examples}) < 2:
        raise UserError(
            f"{name} has too few distinct documents for the classifier ({len(examples)} sampled). "
            "For text files, see --split. To do without it, add --set classifier=off."
        )
    return examples


def filter_documents(job: CurationJob, rank: int, tasks: int) -> None:
    """Applies the rules that need no other document. Of those that pass, it saves the hashes and matches."""
    settings = job.settings
    heuristics = filters.HeuristicFilters(settings)
    models = job.load("classifier.npy") if settings.classifier else np.empty(0)
    test_index = _load_test_index(job) if settings.test_overlap or settings.decontamination else None

    def broken_rule(text: str, corpus: str, rng: np.random.Generator) -> str | None:
        if corpus == "against":
            return "too_large" if len(text) > settings.max_characters else None
        rule = heuristics.broken_rule(text)
        if rule or not settings.classifier:
            return rule
        score = filters.score(models, text)
        return None if filters.keeps(score, settings.classifier.pareto_shape, rng) else "classifier"

    for corpus in ("input", "against"):
        for part_id, part in job.parts_to_do(FILTER, corpus, rank, tasks):
            rng = job.rng(part_id, 0)
            stats = ReadStats(job.skip_bad)
            keys = DuplicateKeys(settings)
            verdicts = bytearray()
            matches = array.array("q")  # pairs of a record's number and a test n-gram's index
            for number, record in enumerate(part):
                document = _load(record, stats)
                text = document.text if document else ""
                rule = broken_rule(text, corpus, rng) if document else "skipped"
                words = dedup.hash_words("" if rule else text)
                if test_index and len(words) and corpus == "input":
                    if not settings.test_overlap:
                        for gram in np.unique(test_index.find(words)[1]):
                            matches.extend((number, gram))
                    elif test_index.overlap(words) > settings.test_overlap.threshold:
                        rule = "test_overlap"
                if not rule:
                    keys.add(number, text, words)
                verdicts.append(_VERDICTS.index(rule or "kept"))

            for name, data in keys.files(job.part_number(part_id)):
                with job.create(f"keys/{name}") as file:
                    file.write(data)
            job.save(f"{FILTER}/{part_id}.npy", np.frombuffer(verdicts, np.uint8))
            job.save(f"matches/{part_id}.npy", np.array(matches, np.int64).reshape(-1, 2))
            counts = {"records": len(verdicts), "too_large": verdicts.count(_VERDICTS.index("too_large"))}
            job.mark_done(FILTER, part_id, part, **counts, tally=dataclasses.asdict(stats))


def pair_duplicates(job: CurationJob, rank: int, tasks: int) -> None:
    """Finds the pairs of documents that share a key, a bucket at a time."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS has no hard limit, and refuses that as the soft one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # the merge opens a file for each part
    for bucket in range(rank, BUCKETS, tasks):
        if not (job.work / f"{PAIR}/{bucket}.json").exists():
            dedup.find_pairs(job.work / "keys", job.work / "pairs", bucket)
            job.save(f"{PAIR}/{bucket}.json", True)


def cluster_duplicates(job: CurationJob, rank: int, tasks: int) -> None:
    """Keeps one document of each cluster, and counts the survivors that have each test n-gram."""
    # Documents are numbered across the parts, those of --against first.
    numbers: dict[PartId, range] = {}
    total = 0
    for corpus in ("against", "input"):
        for result in job.results(FILTER, corpus):
            numbers[result.id] = range(total, total + result.values["records"])
            total += result.values["records"]
    ours = {part_id: span for part_id, span in numbers.items() if part_id.corpus == "input"}
    others = total - sum(map(len, ours.values()))
    starts = np.zeros(max(map(job.part_number, numbers)) + 1, np.int64)
    for part_id, span in numbers.items():
        starts[job.part_number(part_id)] = span.start
    clusters = Clusters(job.work / "clusters", total, job.settings.seed, others)

    def remove_duplicates(rule: str, buckets: range, verdicts_from: str) -> None:
        for bucket in buckets:
            for pairs in dedup.read_pairs(job.work / "pairs", bucket, starts):
                clusters.join(pairs)
        for part_id, span in ours.items():
            verdicts = np.array(job.load(f"{verdicts_from}/{part_id}.npy"))
            documents = np.arange(span.start, span.stop)
            roots = clusters.roots(documents)
            verdicts[(roots != documents) & (verdicts == _KEPT)] = _VERDICTS.index(rule)
            verdicts[roots < others] = _VERDICTS.index("in_other_corpus")
            job.save(f"{CLUSTER}/{part_id}.npy", verdicts)

    remove_duplicates("exact_duplicate", range(1), FILTER)
    remove_duplicates("near_duplicate", range(1, BUCKETS), CLUSTER)

    if rules := job.settings.decontamination:
        counts = np.zeros(len(_load_test_index(job).grams), np.int64)
        for part_id in ours:
            documents, grams = job.load(f"matches/{part_id}.npy").T
            survives = job.load(f"{CLUSTER}/{part_id}.npy")[documents] == _KEPT
            np.add.at(counts, grams[survives], 1)
        job.save("common.npy", counts > (rules.max_documents or np.inf))


def write_documents(job: CurationJob, rank: int, tasks: int) -> None:
    """Reads the input again, cuts out the test sets, and sends each document to kept/ or removed/."""
    rules = job.settings.decontamination
    if rules:
        test_index = _load_test_index(job)
        is_common = job.load("common.npy")
    for part_id, part in job.parts_to_do(WRITE, "input", rank, tasks):
        verdicts = job.load(f"{CLUSTER}/{part_id}.npy")
        matched = set(job.load(f"matches/{part_id}.npy")[:, 0].tolist())
        stats = ReadStats(job.skip_bad)
        counts: collections.Counter[str] = collections.Counter()
        samples: dict[str, list[str]] = collections.defaultdict(list)
        name = f"{part_id.group:06d}-{part_id.byte_range:06d}.jsonl.gz"
        with _gzip_output(job, f"kept/{name}") as kept, _gzip_output(job, f"removed/{name}") as removed:
            for number, record in enumerate(part):
                document = _load(record, stats)
                verdict = _VERDICTS[verdicts[number]] if number < len(verdicts) else None
                if verdict is None or (document is None) != (verdict == "skipped"):
                    raise UserError("An input changed while it was being curated. Run the command again.")
                if document is None:
                    continue
                text = document.text
                fields = without_text(document.fields, job.text_field or "text")  # or what is cut would stay
                if rules and verdict == "kept" and number in matched:
                    spans, grams = test_index.find(dedup.hash_words(text))
                    spans = spans[~is_common[grams]]
                    if len(spans):
                        pieces, rule = dedup.cut_out(text, spans, rules)
                        verdict = rule or "cut"
                if verdict == "kept":
                    kept.write(_json_line(fields, text=text))
                elif verdict == "cut":
                    kept.writelines(
                        _json_line(fields, text=each, piece=n) for n, each in enumerate(pieces, 1)
                    )
                    counts.update(pieces=len(pieces), characters=len(text) - sum(map(len, pieces)))
                else:
                    removed.write(_json_line(fields, rule=verdict, text=text))
                counts[verdict] += 1
                if len(samples[verdict]) < REPORT_SAMPLES:
                    samples[verdict].append(text[:_REPORT_SAMPLE_CHARACTERS])
        job.mark_done(WRITE, part_id, part, counts=counts, samples=samples)


def _load(record: LazyRecord, stats: ReadStats) -> Document | None:
    """None if it is skipped. Unlike `ReadStats.load` it gives empty documents, which belong in removed/."""
    skipped = stats.skipped
    document = stats.load(record)
    return record.load() if document is None and stats.skipped == skipped else document


def _load_test_index(job: CurationJob) -> TestIndex:
    return TestIndex(*(job.load(f"tests/{name}.npy") for name in TestIndex._fields))


@contextlib.contextmanager
def _gzip_output(job: CurationJob, name: str) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """The same bytes whenever it is written. If nothing is written, there is no file."""
    with job.create(name) as file:
        with gzip.GzipFile("", "wb", 4, file, mtime=0) as packed:
            yield packed
            empty = not packed.tell()
        if empty:
            file.truncate(0)


def _json_line(fields: Mapping[str, Any], **ours: Any) -> bytes:
    """A field of the user's that has the name of one of ours gets an underscore."""
    record = dict(ours)
    for name, value in fields.items():
        key = name
        while key in record or (key != name and key in fields):
            key = f"_{key}"
        record[key] = value
    line = json.dumps(record, ensure_ascii=False, default=_jsonable)
    return line.encode("utf-8", "backslashreplace") + b"\n"


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return pydantic_core.to_jsonable_python(value, bytes_mode="base64", fallback=str)
