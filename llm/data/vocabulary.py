"""What noise must know of a tokenizer: its special tokens, and where words and sentences begin."""

import functools
import itertools
import unicodedata

import numpy as np

from llm.data.packing import at, places, previous, starts
from llm.data.rows import INNER_END, PADDING
from llm.tokenizer import Tokenizer
from llm.tokenizer.template import TokenTemplate, find_special, need_special

LONGEST_WORD = 16  # tokens; a script without spaces would otherwise make a row one word
_FULL_STOPS = tuple(".!?。！？۔؟।")
_AFTER_A_STOP = " \n\"'”’»)]」』"


class Vocabulary:
    """Each table has two more entries than the tokenizer has ids, for `INNER_END` and `PADDING`."""

    def __init__(self, tokenizer: Tokenizer, template: TokenTemplate | None = None) -> None:
        """A pretrained model's `template` may give the roles, such as `<mask>`, to tokens of other names."""
        self.tokenizer, self.eos = tokenizer, tokenizer.eos
        roles = template.roles.items() if template else ()
        self._roles = {f"<{role}>": i for role, i in roles}

    def find(self, name: str) -> int | None:
        return self._roles[name] if name in self._roles else find_special(self.tokenizer, name)

    def id(self, name: str) -> int:
        """Of a special token that an objective cannot do without."""
        return self._roles[name] if name in self._roles else need_special(self.tokenizer, name)

    @functools.cached_property
    def filler(self) -> int:
        """The id at places that are padding."""
        return self.eos if (pad := self.find("<pad>")) is None else pad

    @functools.cached_property
    def sentinels(self) -> np.ndarray:
        ids = (self.find(f"<extra_id_{n}>") for n in itertools.count(1))
        return np.array(
            [self.id("<extra_id_0>"), *itertools.takewhile(lambda i: i is not None, ids)], np.int32
        )

    def language_tag(self, number: int, language: str) -> int:
        """A special token named as the language is, or else a sentinel, from the last one down."""
        return self.id(f"<extra_id_{99 - number}>") if (named := self.find(language)) is None else named

    @functools.cached_property
    def ordinary(self) -> np.ndarray:
        """By id: whether it is text, and so may be corrupted."""
        table = np.ones(self.tokenizer.vocab_size + 2, bool)
        table[[*self.tokenizer.special_tokens.values(), self.eos, INNER_END, PADDING]] = False
        return table

    @functools.cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(self.ordinary).astype(np.int32)

    def random(self, uniform: np.ndarray) -> np.ndarray:
        return self._ordinary_ids[(uniform * len(self._ordinary_ids)).astype(np.int32)]

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        """By id: whether it can go on with a word, leaves one open, ends in a stop, is blank, and clings."""
        decode, anchor = self.tokenizer.decode, self.tokenizer.encode("a").tolist()
        # Decoded after another token, a piece shows its space, however the tokenizer spells that.
        skip = len(decode(anchor))
        edges = np.zeros((len(self.ordinary), 5), bool)
        for i in self._ordinary_ids.tolist():
            text = decode([*anchor, i])[skip:]
            bare = text.rstrip(_AFTER_A_STOP)
            edges[i] = (
                _in_word(text[:1]),
                _in_word(text[-1:]) or text == " ",
                bare.endswith(_FULL_STOPS),
                not bare,
                not (text[:1].isspace() or _wide(text[:1])),
            )
        return edges.T.copy()

    def word_starts(self, ids_BT: np.ndarray, backwards_B1: np.ndarray | bool = False) -> np.ndarray:
        """As in BERT, a punctuation mark or a Chinese character is a word of its own."""
        (goes_on, open_after, *_), before_BT = self._edges, previous(ids_BT, -1)
        joined_BT = open_after.take(before_BT) & goes_on.take(ids_BT)
        if np.any(backwards_B1):
            joined_BT = np.where(backwards_B1, goes_on[before_BT] & open_after[ids_BT], joined_BT)
        return (places(ids_BT) - starts(~joined_BT)) % LONGEST_WORD == 0

    def sentence_starts(self, ids_BT: np.ndarray) -> np.ndarray:
        """After a document's end, and after a stop with its closing quotes, unless as in "3.14" or "?!"."""
        index_BT = ids_BT.astype(np.intp)
        stops, blank, clings, ordinary = (table.take(index_BT) for table in (*self._edges[2:], self.ordinary))
        ended_BT = previous(at(stops, starts(~blank)), False)
        inside_BT = clings & ~previous(blank, False)
        return (ended_BT & ~blank & ~inside_BT & ordinary) | previous(ids_BT == self.eos, False)


def _wide(character: str) -> bool:
    return bool(character) and unicodedata.east_asian_width(character) == "W"


def _in_word(character: str) -> bool:
    """Letters, digits, accents and parts of a character, outside the wide East Asian scripts."""
    if not character or _wide(character):
        return False
    return character == "\ufffd" or unicodedata.category(character)[0] in "LNM"
