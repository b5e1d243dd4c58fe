"""Common Crawl's WET files: WARC records that each hold the text of a page."""

from collections.abc import Iterator
from functools import partial
from typing import IO

from llm.errors import Damaged, UserError
from llm.readers import fields
from llm.readers.base import (
    MAX_DOCUMENT,
    BadRecord,
    Document,
    FileInput,
    LazyRecord,
    ReadOptions,
    not_text,
    too_long,
)
from llm.readers.sources import READ_AHEAD, damaged
from llm.readers.text import BLOCK, BOM, with_lf, with_line_number

_FIELDS = {
    "url": "warc-target-uri",
    "id": "warc-record-id",
    "date": "warc-date",
    "language": "warc-identified-content-language",
}


class WetInput(FileInput):
    def records(self, start: int = 0) -> Iterator[LazyRecord]:
        options = fields.resolve_options(dict.fromkeys(["text", *_FIELDS], ""), self.options, self.name)
        offset, number = 0, 1
        try:
            with self.source.open(READ_AHEAD) as file:
                while line := file.readline(BLOCK):
                    if not line.strip():
                        number += 1
                        continue
                    headers, header_lines, body = self._read_record(file, line.removeprefix(BOM), number)
                    number += header_lines
                    if headers.get("warc-type") == "conversion":
                        yield LazyRecord(offset, partial(self._load, headers, body, number, options))
                    elif headers.get("warc-type") not in ("warcinfo", "metadata"):
                        raise UserError(
                            f"{self.name}:{number}: this record holds no extracted text, so the file is "
                            "not WET. Give the crawl's .warc.wet.gz files."
                        )
                    offset += len(body)
                    number += body.count(b"\n") + 1
        except Damaged as error:
            raise with_line_number(error, self.source, number) from None

    def _read_record(self, file: IO[bytes], first: bytes, number: int) -> tuple[dict[str, str], int, bytes]:
        """The headers, the number of lines that they take, and the body.

        warcio parses the headers. Its `ArchiveIterator` would take a file that is cut short for whole.
        """
        from warcio.limitreader import LimitReader
        from warcio.statusandheaders import StatusAndHeadersParser

        if not first.startswith(b"WARC/"):
            raise damaged(self.name, "a record should start here, with WARC/1.0.")
        pairs = StatusAndHeadersParser(["WARC/"]).parse(LimitReader(file, BLOCK), first).headers
        headers = {name.lower(): value for name, value in pairs}
        length = headers.get("content-length", "")
        if not length.isdecimal() or len(length) > 20:
            raise damaged(self.name, "the record has no Content-Length.")
        if int(length) > 4 * MAX_DOCUMENT:
            raise too_long(f"{self.name}:{number}")
        body = file.read(int(length))
        if len(body) < int(length) or file.readline(BLOCK).strip():
            raise damaged(self.name, f"the record is not the {int(length):,} bytes long that it says.")
        return headers, len(pairs) + 2, body

    def _load(self, headers: dict[str, str], body: bytes, number: int, options: ReadOptions) -> Document:
        body = with_lf(body).removeprefix(BOM)
        try:
            text = body.decode(options.encoding)
        except UnicodeDecodeError as error:
            number += body.count(b"\n", 0, error.start)
            raise BadRecord(not_text(f"{self.name}:{number}", options.encoding)) from None
        record = {"text": text} | {name: headers.get(key) for name, key in _FIELDS.items()}
        return fields.to_document(record, options, f"{self.name}:{number}")
