"""Special tokens in users' files: whether `<|im_start|>` in a record is text or that token."""

import dataclasses
import logging
from typing import Literal

from llm.errors import UserError
from llm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

Mode = Literal["text", "parse"] | None
"""`--special-tokens`. Unset is `text`, except that a file written in special tokens is refused."""


@dataclasses.dataclass
class MarkerCount:
    """How many of a file's records spell a special token."""

    records: int = 0
    marked: int = 0
    example: str = ""

    def add(self, tokenizer: Tokenizer, *texts: str) -> None:
        """Counts one record, given the texts of it that the model will read."""
        self.records += 1
        for text in texts:
            if token := tokenizer.find_special(text):
                self.marked += 1
                self.example = self.example or token
                return

    def refuse(self, where: str, mode: Mode) -> None:
        """Raises for a file that is written in special tokens, unless the user has said how to read them."""
        if mode is None and 2 * self.marked > self.records:
            raise UserError(
                f"{self._found(where)}. Give --special-tokens parse to read each as that token, "
                "or --special-tokens text to keep it as ordinary text."
            )

    def check(self, where: str, mode: Mode) -> None:
        """As `refuse`, and logs how many records hold one that stays text."""
        self.refuse(where, mode)
        if self.marked and mode != "parse":
            log.info(f"{self._found(where)}, which stays text.")

    def _found(self, where: str) -> str:
        share = f"{self.marked:,} of {self.records:,} records"
        return f"{where}: {share} hold a special token, such as {self.example}"
