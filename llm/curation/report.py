"""The funnel: what each rule removed, with samples."""

import collections
import html
import json
from collections.abc import Iterator
from typing import Any

from llm.curation.config import STAGES
from llm.curation.job import Job
from llm.curation.phases import SAMPLES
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


def save(job: Job, not_run: dict[str, str]) -> None:
    """Checks that as many documents were written as were read."""
    tally, documents = ReadStats(), 0
    for _, result in job.results("judge", "input"):
        documents += result["records"]
        tally.add(ReadStats(**result["tally"]))
    documents -= (skipped := tally.skipped)
    if not documents:
        raise UserError(f"The input has no document. {tally.first_skipped or 'Check its name.'}")
    counts: collections.Counter[str] = collections.Counter()
    samples: dict[str, list[str]] = {}
    for _, result in job.results("write", "input"):
        counts.update(result["counts"])
        for rule, texts in result["samples"].items():
            samples[rule] = (samples.get(rule, []) + texts)[:SAMPLES]

    always = {"input": True, "against": "against" in job.plans}
    removed: dict[str, int] = {}
    funnel, left = [], documents
    for stage, rules in STAGES.items():
        if always[stage] if stage in always else getattr(job.settings, stage):
            removed |= (own := {rule: counts[rule] for rule in rules})
            left -= sum(own.values())
            funnel.append({"stage": stage, "removed": sum(own.values()), "left": left})
    if left != (kept := counts["kept"] + counts["cut"]):
        raise Mismatch(
            f"{documents} documents were read, and {kept + sum(removed.values())} written. "
            f"If an input changed meanwhile, delete {job.work.parent} and run the command again."
        )

    report: dict[str, Any] = {"documents": documents, "kept": kept, "removed": removed, "skipped": skipped}
    report |= {"kept_records": counts["kept"] + counts["pieces"], "funnel": funnel, "not_run": not_run}
    if job.settings.decontamination:
        report["cut"] = {
            "documents": counts["cut"],
            "pieces": counts["pieces"],
            "characters": counts["characters"],
        }
    if job.settings.classifier:
        report["classifier"] = job.load("classifier.json")
    against = [result for _, result in job.results("judge", "against")]
    if against:
        report["against"] = {key: sum(result[key] for result in against) for key in ("records", "too_large")}
    others = against + [result for _, result in job.results("sample", "good")]
    if (job.work / "tests.json").exists():
        others.append(job.load("tests.json"))
        report["test_sets"] = others[-1]["sets"]
    for result in others:
        tally.add(ReadStats(**result["tally"]))
    report |= {"skipped_elsewhere": tally.skipped - skipped, "first_skipped": tally.first_skipped}
    report |= {"settings": job.settings.model_dump(mode="json"), "samples": samples}

    for name in ("kept", "removed"):
        (job.work / name).mkdir(exist_ok=True)
    for name, text in (
        ("report.html", _page(report)),
        ("report.json", json.dumps(report, indent=1, ensure_ascii=False)),
    ):
        with job.create(name) as file:
            file.write(f"{text}\n".encode("utf-8", "backslashreplace"))


def rows(report: dict[str, Any]) -> Iterator[tuple[tuple[str, str, str, str], float]]:
    """The cells of each line of the funnel, and the share that is left there."""
    yield ("documents", "", f"{report['documents']:,}", "100.0%"), 1.0
    for step in report["funnel"]:
        rules, share = STAGES[step["stage"]], step["left"] / report["documents"]
        yield (step["stage"], f"{step['removed']:,}", f"{step['left']:,}", f"{share:.1%}"), share
        for rule in rules if len(rules) > 1 else ():
            if count := report["removed"][rule]:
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
        yield "Test sets were cut out of {documents:,} kept document(s), leaving {pieces:,} piece(s).".format(
            **found
        )
    for name, found in report.get("test_sets", {}).items():
        if found["short"]:
            stage = "test_overlap" if settings["test_overlap"] else "decontamination"
            shortest = min(settings[stage]["ngram"], settings[stage]["min_words"])
            yield (
                f"{found['short']:,} of the {found['examples']:,} examples in {name} have fewer than "
                f"{shortest} words, and cannot be found inside a document. To look for them too, at the "
                f"risk of removing common phrases, lower {stage}.min_words with --set."
            )
    if large := report["removed"]["too_large"] + report.get("against", {}).get("too_large", 0):
        yield (
            f"{large:,} document(s) have over {settings['max_characters']:,} characters, "
            "and were not examined. For text files, see --split; or --set max_characters=N."
        )
    if skipped := report["skipped"] + report["skipped_elsewhere"]:
        yield f"Skipped {skipped:,} record(s) that cannot be read. The first: {report['first_skipped']}"


def _page(report: dict[str, Any]) -> str:
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>Curation</title><style>{_STYLE}</style>",
        f"<h1>Kept {report['kept']:,} of {report['documents']:,} documents</h1>",
        "<table><tr><th>stage<th>removed<th>left<th>share<th>",
    ]
    for cells, share in rows(report):
        lines.append(f'<tr><td>{"<td>".join(cells)}<td><div style="width: {share:.1%}"></div>')
    lines += ["</table>", *(f"<p>{html.escape(note)}" for note in notes(report))]
    for rule in (*report["removed"], "cut", "kept"):
        if rule != "empty" and (texts := report["samples"].get(rule)):
            lines.append(f"<h2>{rule}</h2>")
            lines += [f'<blockquote dir="auto">{html.escape(text)}</blockquote>' for text in texts]
    return "\n".join(lines)
