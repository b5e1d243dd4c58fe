"""Made-up text in which each token's id says where it stood, so that any noise can be traced."""

import dataclasses
import functools
import itertools
from unittest import mock

import jax
import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

from llm import UserError, load_recipe
from llm.data import noise
from llm.data.rows import PADDING, Rows
from llm.tokenizer.base import CONTROL, Bytes
from llm.training import inputs

WORD, MORE, STOP = range(3)  # an id is 3 * place + one of these
ELSEWHERE = 1200  # the first place of the text that is not the row's
TEXT = 3 * 3 * ELSEWHERE  # ids from here on are special


class Numbered(Bytes):
    def _encode(self, text):
        return [WORD]

    def decode(self, ids):
        return "".join((" a", "b", ".")[i % 3] for i in ids)

    def vocabulary(self):
        return [*map(str, range(TEXT)), "<pad>", "<unk>", "<s>", "</s>", "de", *CONTROL]

    @functools.cached_property
    def special_tokens(self):
        return {piece: i for i, piece in enumerate(self.vocabulary()) if i >= TEXT}


TOKENIZER = Numbered()
SPECIAL = TOKENIZER.special_tokens
PAD, UNK, BOS, EOS, MASK, CLS, SEP = (
    SPECIAL[f"<{name}>"] for name in ("pad", "unk", "s", "/s", "mask", "cls", "sep")
)
SENTINELS = [SPECIAL[f"<extra_id_{n}>"] for n in range(100)]
LENGTHS, RATES = st.integers(8, 70), st.sampled_from([0.15, 0.001, 0.5, 0.95])
_vocabulary = functools.cache(noise.Vocabulary)  # its tables are slow to fill


def recipe_of(name, settings=""):
    return load_recipe(f"{name}-tiny", [f"model.vocab_size={TOKENIZER.vocab_size}", *settings.split()])


def collator_of(name, settings="", paired=False):
    with mock.patch.object(inputs, "Vocabulary", _vocabulary):
        return dataclasses.replace(
            inputs.make_collator(recipe_of(name, settings), {}, TOKENIZER), paired=paired
        )


def denoiser(kind, **settings):
    """Settings that give BART this noise in place of its own."""
    pairs = ({"kind": kind} | settings).items()
    return "objective.denoisers.infill=null " + "".join(f"objective.denoisers.it.{k}={v} " for k, v in pairs)


def text(collator, count, seed=0, ends=0.0, unknown=0.0, more=0.3, length=None):
    """Rows in which these shares of the tokens end a document, are <unk>, and go on with a word."""
    generator, width = np.random.default_rng(seed), collator.shape.width
    draws = generator.random((2, count, 3 * width))
    kinds = np.select([draws[0] < more, draws[0] > 0.93], [MORE, STOP], WORD)
    kinds[:, 1:][kinds[:, :-1] == STOP] = WORD
    ids = 3 * np.r_[:width, ELSEWHERE : ELSEWHERE + 2 * width] + kinds
    ids = np.select([draws[1] < ends, draws[1] > 1 - unknown], [EOS, UNK], ids).astype(np.int32)
    ids[:, min(length or width, collator.shape.text) : width] = PADDING
    return Rows.of(ids[:, :width], seed)._replace(others=ids[:, width:])


def pairs(collator, *lengths):
    """One row, given the length of each side in turn."""
    ids = np.full((1, collator.shape.width), PADDING, np.int32)
    ends = np.cumsum(np.add(lengths, 1))
    ids[0, : ends[-1]] = 3 * np.arange(ends[-1])
    ids[0, ends - 1] = EOS
    return Rows.of(ids, paired=True)._replace(languages=np.array([[2, 1]], np.int32))


@st.composite
def awkward(draw, name, settings, lengths=LENGTHS):
    """A collator with a tiny or odd length, and rows that may be short, or mostly or only special tokens."""
    length = draw(lengths)
    try:
        collator = collator_of(name, f"data.seq_len={length} {settings}")
    except UserError:
        reject()
    shares = st.sampled_from([0, 0.05, 0.5, 1])
    options = {"ends": shares, "unknown": shares, "more": st.sampled_from([0.3, 0.9])}
    options |= {"seed": st.integers(0, 99), "length": st.none() | st.integers(1, 70)}
    return collator, text(collator, 6, **draw(st.fixed_dictionaries(options)))


def sound_batch(collator, rows):
    """The batch, after the checks that hold for every objective."""
    batch = collator.batch(rows)
    for tokens in filter(None, (batch.tokens, batch.source)):
        assert {x.dtype for x in jax.tree.leaves(tokens)} == {np.dtype(np.int32)}
        assert 0 <= tokens.ids.min() <= tokens.ids.max() < TOKENIZER.vocab_size
        assert abs(tokens.positions).max() < max(collator.data.seq_len, batch.tokens.ids.shape[1])
    assert 0 <= batch.targets.min() <= batch.targets.max() < TOKENIZER.vocab_size
    for index in (np.arange(len(rows.ids))[::-2], np.array([0])):
        among_others = jax.tree.map(lambda x, index=index: x[index], batch)
        jax.tree.map(np.testing.assert_array_equal, collator.batch(rows.take(index)), among_others)
    return batch


def picks(batch):
    """(B, T): where an encoder predicts, and its input with the targets put back."""
    weights = next(x for name, x in batch.weights.items() if name.endswith("_token"))
    rows, columns = np.nonzero(weights)
    picked, ids = np.zeros(batch.tokens.ids.shape, bool), batch.tokens.ids.copy()
    picked[rows, batch.places[rows, columns]] = True
    ids[rows, batch.places[rows, columns]] = batch.targets[rows, columns]
    assert picked.sum() == len(rows)
    return picked, ids


def runs(rows):
    """The lengths of the runs of True."""
    return np.array([len(list(run)) for row in rows for true, run in itertools.groupby(row) if true])


def split(ids, separator):
    parts = np.split(ids, np.flatnonzero(np.equal(ids, separator)))
    return [part[n > 0 :].tolist() for n, part in enumerate(parts)]


def shares(values, first, last):
    return np.bincount(values, minlength=last + 1)[first : last + 1] / len(values)
