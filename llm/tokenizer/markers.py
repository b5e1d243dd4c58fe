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

    def check(self, where: str, mode: Mode) -> None:
        """Refuses a file that is written in special tokens, unless the user has said how to read them."""
        if not self.marked or mode == "parse":
            return
        found = f"{where}: {self.marked:,} of {self.records:,} records hold a special token"
        if mode is None and 2 * self.marked > self.records:
            raise UserError(
                f"{found}, such as {self.example}. Give --special-tokens parse to read each as that token, "
                "or --special-tokens text to keep it as ordinary text."
            )
        log.info(f"{found}, such as {self.example}, which stays text.")
