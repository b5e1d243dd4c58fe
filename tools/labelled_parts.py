"""Cuts the small training files of docs/benchmarks.md out of public data, and prints their trivial baselines.

python -m tools.labelled_parts DATA parts
"""

import argparse
import gzip
import json
import random
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from llm.config.finetune import TaskConfig
from llm.evaluation.metrics import squad_metrics
from llm.finetune.examples import read_examples

SOURCES = ("books", "wikipedia", "web_c4")


def _write(path: Path, records: Iterable[Any]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines(keepends=True)


def sst2(data: Path, out: Path) -> None:
    """Most of its rows are short phrases, and its validation set has sentences."""
    header, *rows = _lines(data / "eval/sst2/train.tsv")
    (out / "sst2.tsv").write_text(
        header + "".join([row for row in rows if 12 < len(row.split()) < 24][:2400])
    )


def stsb(data: Path, out: Path) -> None:
    (out / "stsb.csv").write_text("".join(_lines(data / "eval/stsb/stsb-en-train.csv")[::3]))


def answers(data: Path, out: Path) -> None:
    """Each question of NQ-open gets its answer, and those of three others in the same part."""
    generator = random.Random(0)
    questions = [json.loads(line) for line in _lines(data / "eval/nq_open/NQ-open.dev.jsonl")]
    for name, part in (("train", questions[:800]), ("valid", questions[-400:])):
        records = []
        for each in part:
            others = sorted({other["answer"][0] for other in part} - set(each["answer"]))
            choices, label = generator.sample(others, 3), generator.randrange(4)
            choices.insert(label, each["answer"][0])
            records.append({"question": each["question"], "choices": choices, "label": label})
        _write(out / f"answers-{name}.jsonl", records)


def squad(data: Path, out: Path) -> None:
    articles = json.loads((data / "eval/squad/xquad.en.json").read_bytes())["data"]
    for name, part in (("train", articles[:-8]), ("valid", articles[-8:])):
        (out / f"squad-{name}.json").write_text(json.dumps({"data": part}))
    valid = read_examples([str(out / "squad-valid.json")], TaskConfig(task="span"))
    found = squad_metrics([[text for text, _ in x.label] for x in valid], [x.texts[1] for x in valid])
    print(f"Answering with the whole context: F1 {found['f1'].value:.3f}")


def sources(data: Path, out: Path) -> None:
    """Text to pretrain on, and sentences from other documents, labelled with their corpus."""
    generator, texts, train, valid = random.Random(0), [], [], []
    for source in SOURCES:
        with gzip.open(data / f"corpora/{source}.jsonl.gz") as lines:
            documents = [json.loads(line)["text"] for line in lines]
        texts += [{"text": text} for n, text in enumerate(documents) if n % 8 > 1]
        for part, first, count in ((train, 0, 100), (valid, 1, 300)):
            sentences = (
                x for text in documents[first::8] for x in re.split(r"(?<=\.) ", " ".join(text.split()))
            )
            chosen = generator.sample([x for x in sentences if 60 < len(x) < 140], count)
            part += [{"text": sentence, "label": source} for sentence in chosen]
    for name, records in (("text", texts), ("sources-train", train), ("sources-valid", valid)):
        _write(out / f"{name}.jsonl", records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that docs/development.md describes")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    options.out.mkdir(exist_ok=True)
    for cut in (sst2, stsb, answers, squad, sources):
        cut(options.data, options.out)


if __name__ == "__main__":
    main()
