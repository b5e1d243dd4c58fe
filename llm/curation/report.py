"""The curation report: the funnel of what each rule removed, with samples, as JSON and as HTML."""

import collections
import html
import json
from collections.abc import Iterator
from typing import Any

from llm.curation.config import STAGES
from llm.curation.job import CurationJob
from llm.curation.phases import FILTER, REPORT_SAMPLES, SAMPLE, WRITE
from llm.errors import Mismatch, UserError
from llm.readers.base import ReadStats

_STYLE = """\
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 56em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; width: 100% }
td, th { padding: .15em .6em; text-align: right; white-space: pre; font-variant-numeric: tabular-nums }
:is(td, th):first-child { text-align: left }
td:last-child { width: 35%; white-space: normal }
td div { height: .9em; background: #3a78c2 }
blockquote { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 12em; overflow: auto;
  margin: .7em 0; padding: .3em .8em; min-height: 1em; background: #8881; border-left: 3px solid #888 }
"""


def save(job: CurationJob, not_run: dict[str, str]) -> None:
    report = _build(job, not_run)
    for name in ("kept", "removed"):
        (job.work / name).mkdir(exist_ok=True)
    texts = {"report.html": _html(report), "report.json": json.dumps(report, indent=1, ensure_ascii=False)}
    for name, text in texts.items():
        with job.create(name) as file:
            file.write(f"{text}\n".encode("utf-8", "backslashreplace"))


def _build(job: CurationJob, not_run: dict[str, str]) -> dict[str, Any]:
    """Adds up the parts' results, and checks that as many documents were written as were read."""
    stats, records = ReadStats(), 0
    for result in job.results(FILTER, "input"):
        records += result.values["records"]
        stats.merge(ReadStats(**result.values["tally"]))
    skipped = stats.skipped
    documents = records - skipped
    if not documents:
        raise UserError(f"The input has no document. {stats.first_skipped or 'Check its name.'}")
    counts: collections.Counter[str] = collections.Counter()
    samples: dict[str, list[str]] = {}
    for result in job.results(WRITE, "input"):
        counts.update(result.values["counts"])
        for rule, texts in result.values["samples"].items():
            samples[rule] = (samples.get(rule, []) + texts)[:REPORT_SAMPLES]

    is_on = dict(job.settings) | {"input": True, "against": "against" in job.partitions}
    removed: dict[str, int] = {}
    funnel, left = [], documents
    for stage, rules in STAGES.items():
        if is_on[stage]:
            removed |= {rule: counts[rule] for rule in rules}
            count = sum(counts[rule] for rule in rules)
            left -= count
            funnel.append({"stage": stage, "removed": count, "left": left})
    kept = counts["kept"] + counts["cut"]
    if left != kept:
        raise Mismatch(
            f"{documents} documents were read, and {kept + sum(removed.values())} written. "
            f"If an input changed meanwhile, delete {job.work.parent} and run the command again."
        )

    report: dict[str, Any] = {"documents": documents, "kept": kept, "removed": removed, "skipped": skipped}
    report |= {"kept_records": counts["kept"] + counts["pieces"], "funnel": funnel, "not_run": not_run}
    if job.settings.decontamination:
        report["cut"] = {"documents": counts["cut"]} | {key: counts[key] for key in ("pieces", "characters")}
    if job.settings.classifier:
        report["classifier"] = job.load("classifier.json")
    against = [result.values for result in job.results(FILTER, "against")]
    if against:
        report["against"] = {key: sum(each[key] for each in against) for key in ("records", "too_large")}
    others = against + [result.values for result in job.results(SAMPLE, "good")]
    if (job.work / "tests.json").exists():
        tests = job.load("tests.json")
        others.append(tests)
        report["test_sets"] = tests["sets"]
    for each in others:
        stats.merge(ReadStats(**each["tally"]))
    report |= {"skipped_elsewhere": stats.skipped - skipped, "first_skipped": stats.first_skipped}
    return report | {"settings": job.settings.model_dump(mode="json"), "samples": samples}


def funnel_rows(report: dict[str, Any]) -> Iterator[tuple[tuple[str, str, str, str], float]]:
    """The cells of each line of the funnel, and the share that is left there."""
    yield ("documents", "", f"{report['documents']:,}", "100.0%"), 1.0
    for step in report["funnel"]:
        rules = STAGES[step["stage"]]
        share = step["left"] / report["documents"]
        yield (step["stage"], f"{step['removed']:,}", f"{step['left']:,}", f"{share:.1%}"), share
        for rule in rules:
            count = report["removed"][rule]
            if count and len(rules) > 1:
                yield (f"  {rule}", f"{count:,}", "", ""), 0.0


def notes(report: dict[str, Any]) -> Iterator[str]:
    """What the funnel does not show."""
    settings = report["settings"]
    for stage, reason in report["not_run"].items():
        yield f"{stage} was not run: {reason}."
    if found := report.get("classifier"):
        yield (
            f"The classifier sampled {found['good']:,} good and {found['raw']:,} raw documents, "
            f"and its held-out accuracy is {found['held_out_accuracy']:.1%}."
        )
    if found := report.get("cut"):
        documents, pieces = found["documents"], found["pieces"]
        yield f"Test sets were cut out of {documents:,} kept document(s), leaving {pieces:,} piece(s)."
    for name, found in report.get("test_sets", {}).items():
        if found["short"]:
            stage = "test_overlap" if settings["test_overlap"] else "decontamination"
            shortest = min(settings[stage]["ngram"], settings[stage]["min_words"])
            yield (
                f"{found['short']:,} of the {found['examples']:,} examples in {name} have fewer than "
                f"{shortest} words, and cannot be found inside a document. To look for them too, at the "
                f"risk of removing common phrases, lower {stage}.min_words with --set."
            )
    large = report["removed"]["too_large"] + report.get("against", {}).get("too_large", 0)
    if large:
        yield (
            f"{large:,} document(s) have over {settings['max_characters']:,} characters, "
            "and were not examined. For text files, see --split; or --set max_characters=N."
        )
    skipped = report["skipped"] + report["skipped_elsewhere"]
    if skipped:
        yield f"Skipped {skipped:,} record(s) that cannot be read. The first: {report['first_skipped']}"


def _html(report: dict[str, Any]) -> str:
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>Curation</title><style>{_STYLE}</style>",
        f"<h1>Kept {report['kept']:,} of {report['documents']:,} documents</h1>",
        "<table><tr><th>stage<th>removed<th>left<th>share<th>",
    ]
    for cells, share in funnel_rows(report):
        lines.append(f'<tr><td>{"<td>".join(cells)}<td><div style="width: {share:.1%}"></div>')
    lines += ["</table>", *(f"<p>{html.escape(note)}" for note in notes(report))]
    for rule in (*report["removed"], "cut", "kept"):
        if rule != "empty" and (texts := report["samples"].get(rule)):
            lines.append(f"<h2>{rule}</h2>")
            lines += [f'<blockquote dir="auto">{html.escape(text)}</blockquote>' for text in texts]
    return "\n".join(lines)
