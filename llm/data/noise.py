"""What noise must know of a tokenizer: its special tokens, and where words and sentences begin.

Which tokens of a row to corrupt. Each function treats all rows at once, and draws from their keys.
"""

import functools
import itertools
import math
import unicodedata

import numpy as np

from llm.data.packing import at, changes, compact, places, previous, sizes, starts
from llm.data.rows import INNER_END, PADDING, Rows, uniform_at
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


def edges(chances: np.ndarray) -> np.ndarray:
    """They cut [0, 1) into parts in proportion to the chances."""
    return np.cumsum(chances)[:-1] / np.sum(chances)


def _draw(uniform: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Indices, with chances in proportion to those given."""
    return np.searchsorted(edges(chances), uniform, "right")


def one_of(rows: Rows, name: str, weights: list[float]) -> np.ndarray:
    return _draw(rows.uniform(name, 1)[:, 0], np.array(weights))


def some(rows: Rows, name: str, among_B1: np.ndarray, count_B1: np.ndarray, width: int) -> np.ndarray:
    """(B, width): exactly `count` of the first `among` places, or all of them if there are fewer."""
    allowed_BT = np.arange(width) < among_B1
    uniform_BT = np.where(allowed_BT, rows.uniform(name, width), 1)
    return allowed_BT & (count_B1 > 0) & (uniform_BT <= at(np.sort(uniform_BT), count_B1 - 1))


def share(counts: np.ndarray, rate: float) -> np.ndarray:
    """Rounded, and at least one if there is any."""
    return np.minimum(counts, np.maximum(1, np.round(counts * rate))).astype(np.int32)


def most_picked(tokens: int, rate: float, grouped: bool) -> int:
    """Room for what `picked` takes from so many tokens: an even number, with slack for the last span."""
    count = max(1, round(tokens * rate))
    count = max(count + 8, LONGEST_WORD) if grouped else count
    return count + count % 2


def picked(
    rows: Rows, allowed_BT: np.ndarray, units_BT: np.ndarray | None, rate: float, longest: int, room: int
) -> np.ndarray:
    """The given share of the allowed tokens, in spans of n units with a chance of 1/n (Lan et al. 2019).

    The row is cut into such spans, and they are taken in a random order until the share is nearest.
    A unit is a token, unless `units_BT` says where each opens.
    """
    B, T = allowed_BT.shape
    opens_BT = np.ones_like(allowed_BT) if units_BT is None else units_BT
    if longest > 1:
        ends_BT = (1 + _draw(rows.uniform("lengths", T), 1 / np.arange(1, longest + 1))).cumsum(1)
        opening = np.zeros((B, T + 1), bool)
        np.put_along_axis(opening, np.minimum(ends_BT, T), True, axis=1)
        opens_BT = opens_BT & at(opening, opens_BT.cumsum(1) - 1)
    opens_BT = opens_BT | changes(allowed_BT)
    if opens_BT.all():
        starts_BT, sizes_BT = places(opens_BT), np.ones((B, T), np.int32)
    else:
        starts_BT, sizes_BT = starts(opens_BT), sizes(opens_BT)
    uniform_BT = uniform_at(rows.keys[:, None], "spans", starts_BT)
    turns_BT = np.where(allowed_BT, uniform_BT * (1 << 38), 1 << 38).astype(np.int64)
    order_BT = np.sort(turns_BT << 24 | places(turns_BT))[:, :room] & (1 << 24) - 1
    before_BT = places(order_BT) - (order_BT - at(starts_BT, order_BT))  # tokens in the spans taken earlier
    size_BT, wanted_B1 = at(sizes_BT, order_BT), share(allowed_BT.sum(1, keepdims=True), rate)
    taken_BT = (before_BT == 0) | ((before_BT + size_BT / 2 < wanted_B1) & (before_BT + size_BT <= room))
    result = np.zeros_like(allowed_BT)
    np.put_along_axis(result, order_BT, taken_BT, axis=1)
    if units_BT is not None:  # the first span may overfill the room, and then loses whole units
        units_BT = units_BT | opens_BT
        result &= at(result, starts(units_BT) + sizes(units_BT) - 1)
    return result & allowed_BT


def disguised(
    rows: Rows,
    ids_BT: np.ndarray,
    picked_BT: np.ndarray,
    vocabulary: Vocabulary,
    masks: float,
    randoms: float,
) -> np.ndarray:
    """Of the picked tokens, these shares become the mask and a random token; the rest stay."""
    row_N, place_N = np.divmod(np.flatnonzero(picked_BT), picked_BT.shape[1])
    keys_N = rows.keys[row_N]
    fate_N = uniform_at(keys_N, "fate", place_N)
    ids_N = np.where(fate_N < masks, vocabulary.id("<mask>"), ids_BT[row_N, place_N])
    swapped_N = (masks <= fate_N) & (fate_N < masks + randoms)
    ids_N[swapped_N] = vocabulary.random(uniform_at(keys_N[swapped_N], "random", place_N[swapped_N]))
    ids_BT = ids_BT.copy()
    ids_BT[row_N, place_N] = ids_N
    return ids_BT


def span_counts(tokens: np.ndarray, rate: float, mean_span: float) -> tuple[np.ndarray, np.ndarray]:
    """Corrupted tokens and spans, as T5 rounds them."""
    noise = np.minimum(share(tokens, rate), np.maximum(0, tokens - 1))
    return noise, np.minimum(share(noise, 1 / mean_span), tokens - noise)


def alternating_spans(
    rows: Rows, tokens_B1: np.ndarray, width: int, rate: float, mean_span: float
) -> np.ndarray:
    """Kept and corrupted tokens are each cut at random into equally many runs, which take turns."""
    noise_B1, spans_B1 = span_counts(tokens_B1, rate, mean_span)

    def turns(name: str, count_B1: np.ndarray, turn: int) -> np.ndarray:
        most = max(1, int(count_B1.max()))
        runs_BT = previous(some(rows, name, count_B1 - 1, spans_B1 - 1, most), False).cumsum(
            1, dtype=np.int32
        )
        return np.where(np.arange(most) < count_B1, 2 * runs_BT + turn, 2 * width)

    parts = [turns("kept", tokens_B1 - noise_B1, 0), turns("noise", noise_B1, 1)]
    both_BT = np.sort(np.concatenate(parts, axis=1))[:, :width]
    return np.pad(both_BT % 2 == 1, ((0, 0), (0, width - both_BT.shape[1])))


def poisson_spans(
    rows: Rows, units_B1: np.ndarray, width: int, rate: float, mean_span: float
) -> tuple[np.ndarray, np.ndarray]:
    """BART's infilling: the units in a span, and those before which an empty span stands. No two touch."""
    lengths = np.arange(int(4 * mean_span) + 20)
    chances = np.exp([n * math.log(mean_span) - mean_span - math.lgamma(n + 1) for n in lengths])
    wanted_B1 = share(units_B1, rate)
    drawn_BP = _draw(rows.uniform("lengths", width), chances)
    before_BP = drawn_BP.cumsum(1) - drawn_BP
    # The last span is taken whole or not at all, whichever is nearer, so that lengths keep their law.
    taken_BP = (before_BP + drawn_BP / 2 < wanted_B1) | (before_BP == 0)
    drawn_BP = np.minimum(drawn_BP, np.maximum(0, units_B1 - before_BP)) * taken_BP
    gaps_B1 = units_B1 - drawn_BP.sum(1, keepdims=True) + 1
    spans_B1 = taken_BP.sum(1, keepdims=True)
    # At a high rate too few units are left to keep all the spans apart, so neighbours join.
    apart_B1 = np.minimum(spans_B1, gaps_B1)
    ends_BP = at(drawn_BP.cumsum(1), (places(drawn_BP) + 1) * spans_B1 // apart_B1 - 1)
    before_BP = previous(ends_BP, 0)
    drawn_BP, chosen_BT = ends_BP - before_BP, some(rows, "gaps", gaps_B1, apart_B1, width + 1)
    gap_BP = compact(chosen_BT, places(chosen_BT), width, -1)
    firsts_BP = np.where(gap_BP < 0, width, np.minimum(width, gap_BP + before_BP))
    turns, empty = np.zeros((2, len(units_B1), width + 1), np.int8)
    np.put_along_axis(turns, np.where(drawn_BP > 0, firsts_BP, width), 1, axis=1)
    np.put_along_axis(
        turns, np.where(drawn_BP > 0, np.minimum(width, firsts_BP + drawn_BP), width), -1, axis=1
    )
    np.put_along_axis(empty, np.where(drawn_BP == 0, firsts_BP, width), 1, axis=1)
    return turns.cumsum(1)[:, :width] > 0, empty[:, :width] > 0


def _of_segment(rows: Rows, name: str, opens_BT: np.ndarray) -> np.ndarray:
    return at(rows.uniform(name, opens_BT.shape[1]), starts(opens_BT))


def suffix_share(rate: float) -> tuple[float, float]:
    """The widest range of shares whose mean is `rate`."""
    return max(0.0, 2 * rate - 1), min(1.0, 2 * rate)


def suffix(rows: Rows, opens_BT: np.ndarray, rate: float) -> np.ndarray:
    """The end of each segment, of uniformly random length. At least one token is left before it."""
    (least, most), sizes_BT = suffix_share(rate), sizes(opens_BT)
    lengths_BT = np.ceil(sizes_BT * (least + (most - least) * _of_segment(rows, "suffix", opens_BT)))
    return places(opens_BT) - starts(opens_BT) >= np.maximum(1, sizes_BT - lengths_BT)


def fragment(rows: Rows, opens_BT: np.ndarray, rate: float) -> np.ndarray:
    """One run in each segment, which holds that share of it."""
    lengths_BT = share(sizes_BT := sizes(opens_BT), rate)
    firsts_BT = starts(opens_BT) + (
        _of_segment(rows, "fragment", opens_BT) * (sizes_BT - lengths_BT + 1)
    ).astype(int)
    return (firsts_BT <= places(opens_BT)) & (places(opens_BT) < firsts_BT + lengths_BT)


def shuffled(rows: Rows, opens_BT: np.ndarray, sentences_BT: np.ndarray) -> np.ndarray:
    """An order of the places that shuffles the sentences of each segment."""
    turns_BT = starts(opens_BT) + _of_segment(rows, "sentences", opens_BT | sentences_BT)
    return np.argsort(turns_BT, axis=1, kind="stable")


def rotated(rows: Rows, opens_BT: np.ndarray) -> np.ndarray:
    """An order of the places that starts each segment at a random one."""
    starts_BT, sizes_BT = starts(opens_BT), sizes(opens_BT)
    turn_BT = (_of_segment(rows, "rotation", opens_BT) * sizes_BT).astype(int)
    return starts_BT + (places(opens_BT) - starts_BT + turn_BT) % sizes_BT
