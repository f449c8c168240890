"""Reads a JSON file as blocks with one value on each line, however it is laid out."""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise

import polars as pl

from pipecfg.errors import DataError
from pipecfg.formats.inference import encoding
from pipecfg.formats.json.parser import END_FINDER, MAX_DEPTH, TOO_DEEP, LargeObject, describe_syntax_error, take_apart
from pipecfg.formats.options import ReadOptions
from pipecfg.formats.registry import JSON, format_of
from pipecfg.scanner import count_lines
from pipecfg.storage.files import File

LARGE_BYTES = 256 << 10  # from which a block of one object is taken apart
HEAD_BYTES = 1 << 20  # from which the layout is found
SAMPLE_BYTES = 256 << 10  # from which the checker takes the columns of a large file
BLOCK_BYTES = 4 << 20

_SPACE = re.compile(r"[ \t\r\n]*")
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")


@dataclass(frozen=True)
class JsonBlock:
    file: File
    text: bytes
    numbers: Sequence[int]  # for each line of the text, where it begins in the file

    def lines(self) -> pl.DataFrame:
        """Return the `text` and the `index` of each line that is not blank."""
        texts = pl.Series("text", [self.text.decode()]).str.split("\n").explode(empty_as_null=False)
        return texts.to_frame().with_row_index().filter(pl.col("text").str.contains(r"[^ \t\r]"))

    @cached_property
    def large_object(self) -> LargeObject | None:
        """Return the parts of the block, if it is one large object."""
        is_one = len(self.text) >= LARGE_BYTES and self.text.find(b"\n") in (-1, len(self.text) - 1)
        return take_apart(self.text.decode()) if is_one else None

    def locate(self, index: int) -> str:
        return f"{self.file.label}, line {self.numbers[index]}"


class JsonFile:
    """A JSON or JSON Lines file. With `head_only`, it yields just one small block."""

    def __init__(self, file: File, options: ReadOptions, head_only: bool) -> None:
        self._head_only, self._block_bytes = head_only, SAMPLE_BYTES if head_only else BLOCK_BYTES
        self._file, self._document = file, encoding.TextFile(file, options.encoding, cut_at_commas=True)
        self._text = encoding.TextFile(file, options.encoding)
        self.size = file.size
        head = next((block for block in self._pieces(HEAD_BYTES) if block.strip()), b"")
        if not head and format_of(file.name, options.format) is JSON:
            raise DataError(f"{file.label} is empty")
        self._records = (options.records or "").strip(".")
        lines = [line.strip() for line in head.splitlines() if line.strip()][:20]
        self._by_line = not self._records and _is_by_line(lines)

    def blocks(self) -> Iterator[JsonBlock]:
        blocks = self._lines() if self._by_line else self._items()
        return islice(blocks, 1) if self._head_only else blocks

    def notes(self) -> list[str]:
        return [f"{self._text.label}: {note}" for note in self._text.assumed or self._document.assumed]

    def spans(self, size: int | None) -> Iterator["JsonFile"]:
        """Split a JSON Lines file into ranges. Their blocks still name the whole file."""
        for text in (texts := self._text.spans(size if self._by_line else None)):
            span = copy(self)
            span._text, span.size = text, self.size // len(texts)
            yield span

    def _pieces(self, size: int) -> Iterator[bytes]:
        return self._document.blocks(size)

    def _lines(self) -> Iterator[JsonBlock]:
        first = 1
        for text in self._text.blocks(self._block_bytes):
            text = text if b"\n" in text else text.replace(b"\r", b"\n")
            last = first + count_lines(text)
            yield JsonBlock(self._file, text, range(first, last + 1))
            first = last

    def _items(self) -> Iterator[JsonBlock]:
        texts, numbers, size = [], [], 0
        for number, text in _DocumentReader(self._file.label, self._pieces(self._block_bytes)).items(self._records):
            texts.append(text.replace("\n", " "))
            numbers.append(number)
            if (size := size + len(text)) >= self._block_bytes:
                yield JsonBlock(self._file, "\n".join(texts).encode(), numbers)
                texts, numbers, size = [], [], 0
        if texts:
            yield JsonBlock(self._file, "\n".join(texts).encode(), numbers)


def _is_by_line(head: list[bytes]) -> bool:
    if len(head) < 2:
        return False
    whole = [_is_whole(line) for line in head]
    # Should the first line be broken: no document has two whole values in a row, or ends in one.
    return whole[0] or (not head[0].startswith(b"[") and (whole[1:] == [True] or (True, True) in pairwise(whole)))


def _is_whole(line: bytes) -> bool:
    try:
        END_FINDER.decode(line.decode())
    except (ValueError, RecursionError):
        return False
    return True


class _DocumentReader:
    """Walks through a file's values, and into those that are arrays, holding little more than one item."""

    def __init__(self, label: str, pieces: Iterator[bytes]) -> None:
        self._label, self._pieces = label, pieces
        self._text, self._at, self._line = "", 0, 1

    def items(self, records: str) -> Iterator[tuple[int, str]]:
        """Yield the text of each value or array item, or of those at the dotted path, after its line's number."""
        while mark := self._peek():
            if records:
                yield from self._items_at(records, records, 0)
            elif mark == "[":
                yield from self._array_items()
            else:
                yield self._value()

    def _array_items(self) -> Iterator[tuple[int, str]]:
        """Yield the items of a file's array. One object before a list of objects describes them, and is no row."""
        first = ""
        for index in self._entries("]"):
            number, text = self._value()
            if index == 1 and first.startswith("{") and _LIST_OF_OBJECTS.match(text):
                raise DataError(
                    f"{self._label}, line {number}: a list of rows follows an object, which is unlike them; "
                    'set `records: "1"` to take the rows from that list'
                )
            first = first or text
            yield number, text

    def _items_at(self, path: str, records: str, depth: int) -> Iterator[tuple[int, str]]:
        """Yield the items of the list at a path within the next value. The path leads into each item of a list."""
        mark = self._peek()
        if depth > MAX_DEPTH:
            raise self._error(TOO_DEEP)
        if mark == "[" and not path:
            yield from (self._value() for _ in self._entries("]"))
        elif mark == "[" or (mark == "{" and path):
            first, keys, is_found = path.partition(".")[0], list[str](), False
            for index in self._entries("]" if mark == "[" else "}"):
                if mark == "[" and not first.isdecimal():
                    yield from self._items_at(path, records, depth + 1)
                    continue
                keys.append(key := str(index) if mark == "[" else self._key())
                if f"{path}.".startswith(f"{key}."):  # a key may hold dots
                    is_found = True
                    yield from self._items_at(path[len(key) + 1 :], records, depth + 1)
                elif self._peek() == "[":
                    deque((self._value() for _ in self._entries("]")), maxlen=0)
                else:
                    self._value()
            if keys and not is_found:
                raise self._error(
                    f"there is no '{records}' to take `records` from (its keys are: {', '.join(keys[:20])})"
                )
        elif mark == "{" or self._value()[1] != "null":
            raise self._error(f"there is no list at '{records}' to take `records` from")

    def _entries(self, end: str) -> Iterator[int]:
        """Step into a list or an object, and yield at each entry, which the caller then moves past."""
        self._at += 1
        index = 0
        while self._peek() == "," if index else self._peek() != end:
            self._at += bool(index)
            yield index
            index += 1
        if self._peek() != end:
            raise self._broken(json.JSONDecodeError(f"Expecting ',' or '{end}'", self._text, self._at))
        self._at += 1

    def _key(self) -> str:
        key = json.loads(self._value()[1]) if self._peek() == '"' else None
        if key is None or self._peek() != ":":
            raise self._broken(json.JSONDecodeError("Expecting a key and ':'", self._text, self._at))
        self._at += 1
        return str(key)

    def _value(self) -> tuple[int, str]:
        self._peek()
        while True:
            try:
                end = END_FINDER.raw_decode(self._text, self._at)[1]
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                self._check_size(error.pos)
                if error.msg.startswith("Unterminated"):
                    self._check_size(len(self._text))
                elif error.pos < len(self._text):
                    raise self._broken(error) from None
                if not self._read_more():
                    raise self._broken(error) from None
            else:
                self._check_size(end)
                found = self._line, self._text[self._at : end]
                self._move(end)
                return found

    def _peek(self) -> str:
        """Move to the next character that is no space, and return it."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to) or self._text.count("\r", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Read at least as much again as is left, since a value that is cut off is parsed anew."""
        pieces: list[str] = []
        missing = len(self._text) - self._at
        while (not pieces or missing > 0) and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece.decode())
            missing -= len(piece)
        if pieces:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return bool(pieces)

    def _check_size(self, end: int) -> None:
        if end - self._at > encoding.MAX_ROW_BYTES:
            limit = f"{encoding.MAX_ROW_BYTES >> 20} MB"
            raise self._error(
                f"one row is over {limit}, which is the limit; set `records:`, or save the rows as JSON Lines"
            )

    def _broken(self, error: json.JSONDecodeError) -> DataError:
        self._move(error.pos)
        return self._error(describe_syntax_error(error))

    def _error(self, problem: str) -> DataError:
        return DataError(f"{self._label}, line {self._line}: {problem}")
