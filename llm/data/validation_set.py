"""The validation set: the held-out text on which a run is evaluated, within one budget for all corpora."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np

from llm.data.corpus import for_each
from llm.data.rows import Rows
from llm.data.stream import Stream
from llm.errors import first_few

log = logging.getLogger(__name__)

FULL_SHARES = 32  # an evaluation reads at most this many times `eval.tokens`


def token_limit(held_out: list[int], each: int, least: int) -> int:
    """The most tokens that any corpus gives, if they hold out so many and `each` is asked for.

    Max-min fairness: the limit is the same for all, and what a small corpus leaves goes to the others.
    It is not lowered below `least`.
    """
    budget = FULL_SHARES * each
    for done, tokens in enumerate(sorted(held_out)):
        share = budget // (len(held_out) - done)
        if share < min(tokens, each):
            return min(each, max(share, least))
        budget -= min(tokens, each)
    return each


class ValidationSet(Mapping[str, tuple[Rows, float | None]]):
    """By corpus: its samples, and their bytes of text if the loss `measures_text`.

    All the text is read and checked here, so damage stops a run at its start, and no evaluation waits for
    storage. Only its ids are kept, as they are stored. A corpus's samples are made when they are asked for.
    """

    def __init__(self, stream: Stream, tokens: int, measures_text: bool) -> None:
        self._stream, self._measures_text = stream, measures_text
        corpora = {name: corpus for name, corpus in stream.corpora.items() if corpus.evaluated_tokens}
        missing = [
            f"The corpus '{name}' holds out no document, so it has no validation loss."
            for name in stream.corpora
            if name not in corpora
        ]
        for warning in first_few(missing):
            log.warning("%s", warning)
        held_out = [corpus.evaluated_tokens for corpus in corpora.values()]
        limit = token_limit(held_out, tokens, stream.shape.width)
        if limit < tokens:
            log.info(
                "%d corpora share %d times eval.tokens, so each is evaluated on up to %s tokens.",
                *(len(corpora), FULL_SHARES, f"{limit:,}"),
            )

        def read(name: str) -> tuple[np.ndarray, float]:
            ids, text_bytes = corpora[name].read_validation(limit)
            return ids if corpora[name].has_inner_ends else ids.astype(corpora[name].dtype), text_bytes

        self._texts = for_each(corpora, read)
        self.samples = sum(len(rows.ids) for rows, _ in self.values())
        """Of all the corpora."""

    def __getitem__(self, name: str) -> tuple[Rows, float | None]:
        ids, text_bytes = self._texts[name]
        return self._stream.held_out_rows(name, ids), text_bytes if self._measures_text else None

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)
