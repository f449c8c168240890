"""Finds the encoding of a text file, and reads the file as blocks of whole lines in UTF-8."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from pipecfg.errors import DataError
from pipecfg.scanner import is_ascii, is_utf8
from pipecfg.storage.files import File

MAX_ROW_BYTES = 32 << 20
_NAMES = {"utf_16": "UTF-16", "cp1252": "Windows-1252 (set `encoding` if its letters look wrong)"}
# Central European or Baltic text, read as Windows-1252, has words that no Western language spells: Èíslo, Wp³ata.
_NOT_WESTERN = re.compile(r"(?i)[áíúýðþ]\w{0,20}[èìòùøõû]|[èìòùøõû]\w{0,20}[áíúýðþ]|[a-z][³¹¿¾]+[a-z]{2}")
_SPELLED_BYTES = 64 << 10  # of lines with such letters, in which these words are looked for


class TextFile:
    def __init__(self, file: File, encoding: str | None, cut_at_commas: bool = False) -> None:
        self.label, self._file, self._encoding = file.label, file, encoding
        self._is_guessed = encoding is None
        self._cut_at_commas = cut_at_commas  # for text that may be one endless line

    @property
    def assumed(self) -> list[str]:
        """Describe the encoding, if it was neither given nor UTF-8."""
        name = _NAMES.get(self._encoding or "")
        return [f"read it as {name}"] if name and self._is_guessed else []

    def blocks(self, size: int) -> Iterator[bytes]:
        """Yield the text without its byte order mark, cut at line ends into blocks of about this size."""
        blocks = self._in_utf8(self._whole_lines(self._file.chunks(size)))
        yield next(blocks, b"").removeprefix(b"" if self._file.start else codecs.BOM_UTF8)
        yield from blocks

    def spans(self, size: int | None) -> list["TextFile"]:
        """Split into ranges of about this size, assuming UTF-8 unless the file is known to be something else."""
        if size is None or codecs.lookup(self._encoding or "utf-8").name != "utf-8":
            return [self]
        spans = self._file.spans(size)
        return [TextFile(span, "utf-8") for span in spans] if len(spans) > 1 else [self]

    def _in_utf8(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        for block in blocks:
            # The encoding is chosen where it first matters, however late that is.
            if self._encoding is None and is_ascii(block):
                yield block
            else:
                self._encoding = self._encoding or (
                    "utf_8" if is_utf8(block) or _is_mostly_utf8(block) else self._detect(block)
                )
                yield from self._whole_lines(self._recode(chain([block], blocks), self._encoding))

    def _detect(self, block: bytes) -> str:
        from charset_normalizer import from_bytes

        if len(block) % 2 and block.endswith((b"\n", b"\r", b",")):  # the cut may have halved a UTF-16 line end
            block = block[:-1]
        best = from_bytes(block, cp_isolation=list(_NAMES), threshold=0.5).best()
        if (charset := self._file.stored.charset) not in (None, "utf-8") and not (best and best.bom):
            return str(charset)  # never asked for UTF-8, which many servers label with a default charset of their own
        if best is not None and (best.encoding != "cp1252" or _is_western(block)):
            return best.encoding
        raise DataError(
            f"{self.label} does not look like UTF-8, UTF-16 or Windows-1252; set `encoding:`, such as windows-1250 "
            "(Central Europe), windows-1251 (Cyrillic), windows-1257 (Baltic), gb18030, shift_jis or mac-roman"
        )

    def _recode(self, blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(encoding)()
        as_is = codecs.lookup(encoding).name == "utf-8"
        try:
            for block in blocks:
                if self._is_guessed and encoding == "cp1252" and _is_mostly_utf8(block):
                    encoding = "utf_8"
                    raise UnicodeError  # what looked like Windows-1252 further up was a stray byte
                text = "" if as_is and is_utf8(block) else decoder.decode(block)
                yield block if as_is else text.encode()
            yield decoder.decode(b"", final=True).encode()
        except UnicodeError as error:
            place = f"{self.label}, line {self._first_bad_line(encoding)}"
            raise DataError(f"{place}: this is not {encoding.replace('_', '-')} text; set `encoding:`") from error

    def _first_bad_line(self, encoding: str) -> int:
        decoder, line = codecs.getincrementaldecoder(encoding)("replace"), 1
        try:
            for block in self._whole_lines(self._file.chunks(1 << 20)):
                good, bad, _ = decoder.decode(block).partition("\ufffd")
                line += len(re.findall("\r\n?|\n", good))
                if bad:
                    break
        except UnicodeError:  # UTF-16 without a byte order mark
            pass
        return line

    def _whole_lines(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        rest = b""
        for chunk in chunks:
            # A final CR may be half of a CRLF.
            end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
            if end := end or (chunk.rfind(b",") + 1 if self._cut_at_commas else 0):
                yield chunk if not rest and end == len(chunk) else b"".join((rest, memoryview(chunk)[:end]))
                rest = chunk[end:]
            else:
                rest += chunk
            if len(rest) > MAX_ROW_BYTES:
                raise DataError(f"{self.label} has a line of over {MAX_ROW_BYTES >> 20} MB, which is the limit")
        if rest not in (b"", b"\x1a"):  # DOS programs end a file with Ctrl-Z
            yield rest


def _is_western(block: bytes) -> bool:
    lines = b"\n".join(line for line in block.splitlines() if not line.isascii())
    return not _NOT_WESTERN.search(lines[:_SPELLED_BYTES].decode("cp1252", "replace"))


def _is_mostly_utf8(block: bytes) -> bool:
    """Return whether the block has letters in UTF-8, and no more stray bytes. Any code page would garble those."""
    text = block.decode(errors="ignore")
    letters = len(text) - len(text.encode("ascii", "ignore"))
    return letters >= max(len(block) - len(text.encode()), 1)
