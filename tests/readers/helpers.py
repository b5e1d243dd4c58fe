import pickle

from llm.readers.base import ReadOptions
from llm.readers.inputs import Texts, open_inputs


def opened(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (only,) = open_inputs([str(folder / name)], ReadOptions(**options))
    return pickle.loads(pickle.dumps(only))


def read(folder, name, content, **options):
    return list(Texts([opened(folder, name, content, **options)]))


def salvage(folder, name, content, **options):
    """What --skip-bad keeps, and how many records it skips."""
    texts = Texts([opened(folder, name, content, **options)], skip_bad=True)
    return list(texts), texts.stats.skipped


def named(value):
    return value if isinstance(value, str) and len(value) < 40 else ""
