import gzip
import json
import os
import random
import string
from pathlib import Path

from llm.curation import config
from llm.curation.curate import CurationInputs, run_curation
from llm.curation.executors import Executor

NO_FILTERS = ["language=off", "quality=off", "repetition=off"]


def distinct(count, seed=0, length=6):
    """Words of which no two are alike."""
    generator, found = random.Random(seed), {}
    while len(found) < count:
        found["".join(generator.choices(string.ascii_lowercase, k=length))] = None
    return list(found)


def text(count, seed=0):
    return " ".join(distinct(count, seed))


def write(path, records):
    lines = (json.dumps({"text": each} if isinstance(each, str) else each) + "\n" for each in records)
    path.write_text("".join(lines))
    return path


def read(folder):
    files = sorted(folder.iterdir())
    return [json.loads(line) for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]


def contents(out):
    files = [*out.glob("kept/*"), *out.glob("removed/*"), *out.glob("report.*")]
    return {str(file.relative_to(out)): file.read_bytes() for file in files}


def real(name):
    return Path(os.environ["LLM_TEST_DATA"]) / name


def real_records(name):
    with (gzip.open if name.endswith(".gz") else open)(real(name), "rb") as file:
        return [json.loads(line) for line in file]


def curate(
    source, out, *overrides, recipe="massivetext", executor=None, part_bytes=None, skip_bad=False, **others
):
    named = {name: [str(path)] for name, path in others.items()}
    given = CurationInputs([str(source)], skip_bad=skip_bad, **named)
    settings = config.load(recipe, overrides)
    return run_curation(given, settings, str(out), executor or Executor(workers=1), part_bytes=part_bytes)


def jaccard(a, b):
    """Of the 13-grams of two lists of words."""
    a, b = ({tuple(words[n : n + 13]) for n in range(len(words) - 12)} for words in (a, b))
    return len(a & b) / len(a | b)


def near_copy(words, similarity, seed):
    """The words with their end replaced, by as little as takes the similarity down to about this."""
    changed = round((len(words) - 12) * (1 - similarity) / (1 + similarity))
    return words[: len(words) - changed] + distinct(changed, seed, 9)
