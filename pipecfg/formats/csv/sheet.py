"""One CSV file as a sheet of text cells."""

import re
from bisect import bisect_left, bisect_right
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import accumulate, takewhile

import polars as pl

from pipecfg import scanner
from pipecfg.errors import DataError
from pipecfg.formats.csv import lookout
from pipecfg.formats.csv.ending import ends_plainly, from_a_row, is_cut_off
from pipecfg.formats.csv.layout import (
    CsvLayout,
    Split,
    Splitter,
    filled_rows,
    find_layout,
    has_same_layout,
    holds,
    is_plain,
)
from pipecfg.formats.csv.parser import CsvRecord, count_lines, joined_rows, unmark, unmark_name
from pipecfg.formats.csv.repeats import without_repeats
from pipecfg.formats.inference import encoding, footer
from pipecfg.formats.inference.guess import missing_text_columns, quote_value
from pipecfg.formats.inference.sheets import BadRow, Row, Sheet, TextBatch
from pipecfg.formats.inference.signs import count_apart
from pipecfg.formats.inference.source import TextSource
from pipecfg.formats.inference.unlike import find_unlike
from pipecfg.formats.options import SUFFIX_SEPARATORS, ReadOptions
from pipecfg.formats.registry import suffix_of
from pipecfg.formats.scans import make_frame, map_ahead
from pipecfg.scanner import CellFormat
from pipecfg.storage.files import File, MemoryFile
from pipecfg.storage.workers import open_each

HEAD_BYTES = 256 << 10  # from which the layout is found
SAMPLE_BYTES = 256 << 10  # from which types are guessed
TAIL_BYTES = 16 << 10  # in which the footer is looked for
BLOCK_BYTES = 8 << 20

_NA = re.compile(r"NA(?<!\wNA)\b")

PlainLayouts = dict[tuple[str, str | None], CsvLayout]  # of earlier files, by their header and their suffix's separator


def open_csv(label: str, files: Sequence[File], options: ReadOptions) -> TextSource:
    is_small = sum(file.size for file in files) <= lookout.SMALL_BYTES
    open_sheet = partial(CsvSheet, options=options, plain_layouts={}, is_small=is_small)
    return TextSource(label, open_each(open_sheet, files), options)


class CsvSheet(Sheet):
    size: int

    def __init__(self, file: File, options: ReadOptions, plain_layouts: PlainLayouts, is_small: bool = True) -> None:
        self.label, self.place, self.partition = file.label, file.label, file.partition
        self._text = encoding.TextFile(file, options.encoding)
        suffix_separator = SUFFIX_SEPARATORS.get((options.format or suffix_of(file.name)).lower())
        head = self._head(options.skip or 0)
        header = head[: head.find("\n") + 1]
        layout = plain_layouts.get((header, suffix_separator))
        if layout is None or not has_same_layout(head, header, layout):
            layout = find_layout(file.label, head, options, suffix_separator)
            if is_plain(head, header, layout, options):
                plain_layouts[header, suffix_separator] = layout
        self._layout, self._options = layout, options
        self.names, self.ambiguous_marks = list(map(unmark_name, layout.names[: layout.width])), layout.ambiguous_marks
        self.size, self.left_out = file.size, layout.left_out
        self._whole = self  # of which this sheet may be a span
        self._footer_bytes: int | None = None  # until the end has been seen
        self._joined: list[str] = []
        self._has_na = bool(_NA.search(head))
        for size, lines in (old for label, *old in options.loaded if label == file.label):
            old_text = encoding.TextFile(MemoryFile(file.label, file.content()[:size]), options.encoding)
            if (start := sum(map(len, old_text.blocks(HEAD_BYTES)))) > self._layout.start:
                self._layout = replace(self._layout, start=start, lines=lines)
        self._lookout = lookout.Lookout(layout, options, is_small)
        self._unlike: list[int] | None = [] if options.footer == 0 else None  # the rows to leave out, once searched for
        self._last_unlike: list[Row] = []
        self._notes = self._apart = self._unlike_in_footer = 0  # rows at the end
        self._following: encoding.TextFile | None = None  # the next span

    @cached_property
    def _missing_text(self) -> Collection[int]:
        """Return the columns in which a bare NA is null."""
        declared = {name.casefold() for name, _ in self._options.types}
        found = missing_text_columns(self.sample()[0].cells)
        return [index for index in found if self.names[index].casefold() not in declared]

    @property
    def assumed(self) -> Sequence[str]:
        return [*self._text.assumed, *self._joined]

    def batches(
        self, columns: Sequence[int], verbatim: Collection[int], formats: Mapping[int, CellFormat]
    ) -> Iterator[TextBatch]:
        if self._has_na and self.size > BLOCK_BYTES:  # the scanner spares `_with_nulls` most of its work
            formats = {**dict.fromkeys(self._whole._missing_text, CellFormat(nulls=("NA",))), **formats}
        whole, done, is_known = self._whole, 0, False
        read = columns or sorted(self._layout.watch.columns & {0})  # which is scanned for a repeated header anyway
        for block, split, line, splitter in self._splits(read, self._body(BLOCK_BYTES), formats):
            if whole._unlike is None and self._lookout.sees(block, read, split.cells):
                whole._search_once()
            if (unlike := whole._unlike) and not is_known:
                if self._text is not whole._text and len(unlike) > whole._unlike_in_footer:
                    raise DataError(f"{self.label} has rows to leave out, which a range of it cannot tell")
                self.recalls, is_known = self.recalls + (unlike[0] < done and self._text is whole._text), True
            split = self._with_nulls(splitter, read, block, split) if self._has_na else split
            batch = self._batch(splitter, block, split, line)
            yield self._without_unlike(
                batch if columns else replace(batch, cells=make_frame([], len(split.cells))), done
            )
            done += split.cells.height

    def _without_unlike(self, batch: TextBatch, start: int) -> TextBatch:
        rows = (self._text is self._whole._text and self._whole._unlike) or []
        own = rows[bisect_left(rows, start) : bisect_left(rows, start + batch.cells.height)]
        return batch.without([row - start for row in own])

    def read_together(
        self, sheets: Sequence[Sheet], columns: Sequence[int], formats: Mapping[int, CellFormat]
    ) -> tuple[TextBatch, list[int]] | None:
        """Scan the files as one block, if each line is a row and no cell depends on its file."""
        alike = [
            other for other in sheets if isinstance(other, CsvSheet) and other._layout.dialect == self._layout.dialect
        ]
        if len(alike) < len(sheets) or scanner.native is None:
            return None
        bodies, room = [], 4 * BLOCK_BYTES  # archives expand
        for sheet in alike:
            blocks = []
            for block in sheet._body(BLOCK_BYTES):
                blocks.append(block)
                if (room := room - len(block)) < 0:
                    return None
            body = b"".join(blocks)
            bodies.append(body if body.endswith(b"\n") or not body else body + b"\n")
        split = Splitter(self._layout, columns, formats).split_fast(joined := b"".join(bodies))
        if split is None or split.rest or split.may_repeat or split.lines != split.cells.height:
            return None
        if any(sheet._has_na for sheet in alike) and any(holds(cells, "NA") for cells in split.cells):
            return None
        if any(sheet._unlike or sheet._layout.starts_oddly for sheet in alike):
            return None
        if any(sheet._unlike is None for sheet in alike) and self._lookout.sees(joined, columns, split.cells):
            return None
        heights = [body.count(b"\n") for body in bodies]
        starts = [0, *accumulate(heights)]

        def locate(row: int) -> str:
            index = bisect_right(starts, row) - 1
            return alike[index]._locate(alike[index]._layout.lines + row - starts[index])

        return TextBatch(unmark(split.cells), locate), heights

    def sample(self) -> tuple[TextBatch, bool]:
        splitter, blocks = Splitter(self._layout, range(len(self.names))), self._body(SAMPLE_BYTES)
        block, following = next(blocks, b"") + next(blocks, b""), next(blocks, None)
        block, split = self._without_headers(splitter, block, splitter.split(block), self._layout.lines)
        is_all = following is None and not split.rest
        if self._unlike is None and self._lookout.sees(block, range(len(self.names)), split.cells, is_sample=True):
            self._search_once()
        if self._unlike is None and is_all and self._lookout.sees_sums(split.cells):
            self._search_once()
        if self._unlike is None and is_all:
            self._unlike = []
        return self._without_unlike(self._batch(splitter, block, split, self._layout.lines), 0), is_all

    def spans(self, size: int | None) -> Sequence[Sheet]:
        """Split at line ends. A range that ends inside quotes raises, so if none does, each began with a row."""
        sheets: list[CsvSheet] = []
        size = None if len(self._unlike or ()) > self._unlike_in_footer else size
        for text in (texts := self._text.spans(size and max(size, 2 * (self._layout.start + len(BOM_UTF8))))):
            sheet = copy(self)
            sheet._text, sheet._layout = text, replace(self._layout, start=0) if sheets else self._layout
            sheet._footer_bytes, sheet.size = 0, self.size // len(texts)
            if sheets:
                sheets[-1]._following = text
            sheets.append(sheet)
        sheets[-1]._footer_bytes = None
        return sheets

    def _head(self, skip: int) -> str:
        head, wanted = b"", skip + 10
        for block in self._text.blocks(HEAD_BYTES):
            head += block
            wanted -= block.count(b"\n") or block.count(b"\r")
            if wanted <= 0 and len(head) > HEAD_BYTES // 2:
                break
        return head.decode()

    def _body(self, size: int, footer_bytes: int | None = None) -> Iterator[bytes]:
        """Yield the blocks of text between the header and the footer, which is found on the way if it is not known."""
        footer_bytes = self._footer_bytes if footer_bytes is None else footer_bytes
        reach = TAIL_BYTES * (1 + (self._options.footer or 0)) if footer_bytes is None else footer_bytes
        held, length = deque[bytes](), 0
        for block in self._below_header(size):
            held.append(block)
            length += len(block)
            while held and length - len(held[0]) >= reach:
                length -= len(held[0])
                yield held.popleft()
        if footer_bytes is None:
            if length < reach and self._text is not self._whole._text:  # this range is too short to tell
                deque(self._whole._body(BLOCK_BYTES), maxlen=0)
                if (footer_bytes := self._whole._footer_bytes or 0) > length:
                    raise DataError(f"the footer of {self.label} begins above its last range")
            else:
                tail = b"".join(block[-reach:] for block in held)[-reach:]
                footer_bytes = self._whole._find_footer(tail, is_all=length < reach)
            self._footer_bytes, self.left_out = footer_bytes, self._whole.left_out
        length -= footer_bytes
        for block in held:
            if length > 0:
                yield block[:length]
            length -= len(block)

    def _find_footer(self, tail: bytes, is_all: bool) -> int:
        """Return the length of the footer, given the end of the file."""
        text = tail.decode() if is_all else from_a_row(tail.decode(errors="ignore"), self._layout.dialect.multiline)
        told = self._options.footer
        if told is None and not self._last_unlike and ends_plainly(text, self._layout):
            return 0
        found = list(filled_rows(text, self._layout.dialect))

        def length(count: int) -> int:
            return len(text[found[-count][0].start :].encode()) if count else 0

        if told is not None and told > len(found):
            raise DataError(f"{self.label} has fewer rows than the {told:,} of `footer`")
        if told is None and any(record.unclosed is not None for record, _ in found):
            return 0
        rows, width = [row for _, row in found], len(self._layout.names)
        count = self._notes = footer.count_notes(rows[-footer.LAST_ROWS :], width) if told is None else told
        if told is None and not count and is_cut_off(text, rows, width):
            line = (
                self._layout.lines
                + 1
                + sum(count_lines(block.decode()) for block in self._body(BLOCK_BYTES, length(1)))
            )
            raise DataError(
                f"{self.label}, line {line}: the file seems cut off, as its last line is short and has no end; "
                f"set `footer: 1` to leave that line out, or {footer.KEEP} it"
            )
        rows = rows[: len(rows) - count]
        self._apart = count_apart(rows[-footer.LAST_ROWS :]) * (told is None)
        if self._unlike is None and (self._apart or self._layout.watch.sees_end(rows)):
            self._search(length(count))
        self._leave_out(*footer.describe_notes(count * (told is None), "line"))
        # A total at the end joins the footer, so that the file can still be read in ranges.
        pairs = zip(self._last_unlike, reversed(rows), strict=False)
        self._unlike_in_footer = len([*takewhile(lambda pair: pair[0].filled == pair[1].filled, pairs)])
        return length(count + self._unlike_in_footer)

    def _search_once(self) -> None:
        if self._footer_bytes is None:
            deque(self._body(BLOCK_BYTES), maxlen=0)
        if self._unlike is None:
            self._search(self._footer_bytes)

    def _search(self, footer_bytes: int | None) -> None:
        """Find the rows above the footer that are unlike the others."""

        def splits(columns: Sequence[int]) -> Iterator[tuple[bytes, Split, int, Splitter]]:
            return self._splits(columns, self._body(BLOCK_BYTES, footer_bytes), {})

        def number(index: int) -> int:
            for block, split, line, splitter in splits(()):
                if index < split.cells.height:
                    return line + 1 + splitter.offsets(block, split)[index]
                index -= split.cells.height
            raise IndexError(index)

        cells = (split.cells for _, split, _, _ in splits(range(len(self.names))))
        marks, height = find_unlike(cells, self.names, self._options, apart=self._apart)
        place = footer.Place(self.label, "line", number, self.names, self._layout.header_rows, self._notes)
        unlike, said = footer.settle(marks, height, place, self._options)
        rows = {
            mark.index: mark.row for mark in marks[-footer.LAST_ROWS :] if mark.index in unlike[-footer.LAST_ROWS :]
        }
        self._last_unlike = [rows[index] for index in takewhile(rows.__contains__, reversed(range(height)))]
        self._leave_out(*said)
        self._unlike = unlike

    def _leave_out(self, *said: str) -> None:
        self.left_out = self._whole.left_out = list(dict.fromkeys([*self._whole.left_out, *said]))

    def _below_header(self, size: int) -> Iterator[bytes]:
        above = self._layout.start
        for block in self._text.blocks(size):
            if len(block) > above:
                yield block[above:]
            above = max(0, above - len(block))

    def _splits(
        self, columns: Sequence[int], blocks: Iterable[bytes], formats: Mapping[int, CellFormat]
    ) -> Iterator[tuple[bytes, Split, int, Splitter]]:
        """Yield each block with its cells, the number of lines above it, and what has split it."""
        splitter, line, rest, block = Splitter(self._layout, columns, formats), self._layout.lines, b"", b""
        blocks = lookout.cut_above_gaps(blocks) if self._layout.later else blocks
        # Blocks are split ahead on the bet that each begins with a row.
        for block, split in map_ahead(lambda block: (block, splitter.split_fast(block)), blocks):
            if rest:
                block = rest + block
                split = splitter.split_fast(block)
            block, split = self._without_headers(splitter, block, split or splitter.split_strict(block)[0], line)
            yield block, split, line, splitter
            if split.unclosed is not None:
                raise self._unclosed(line + split.unclosed, "is not closed at the end of a cell")
            line, rest = line + split.lines, split.rest
            if len(rest) > encoding.MAX_ROW_BYTES:
                raise self._unclosed(line, f"is not closed within the limit of {encoding.MAX_ROW_BYTES >> 20} MB a row")
        if rest:
            raise self._unclosed(line, "is never closed")
        if self._following and self._layout.later and (end := block[lookout.last_gap(block) :]):
            ahead = next(self._following.blocks(TAIL_BYTES))  # a second table may begin across the two spans
            without_repeats(end + ahead, self._layout, self.label, line, self._rows_from)

    def _without_headers(self, splitter: Splitter, block: bytes, split: Split, line: int) -> tuple[bytes, Split]:
        """Leave out the lines that repeat the header, and refuse a second table. A typed column has neither."""
        if later := self._layout.later:
            is_typed = (int(column.name) in later.header.words for column in split.cells if column.dtype != pl.String)
            may_have = split.may_repeat or (split.lines > split.cells.height and not any(is_typed))
            rows = without_repeats(block, self._layout, self.label, line, self._rows_from) if may_have else block
            if rows is not block:
                self._leave_out(later.described)
                return rows, splitter.split(rows)
        return block, split

    def _rows_from(self, number: int) -> int | None:
        if self.size > BLOCK_BYTES or self._text is not self._whole._text:
            return None
        text = b"".join(self._text.blocks(BLOCK_BYTES)).decode()
        return sum(record.line + 1 >= number for record, _ in filled_rows(text, self._layout.dialect))

    def _with_nulls(self, splitter: Splitter, columns: Sequence[int], block: bytes, split: Split) -> Split:
        """Make NA null in the columns where it spells missing text, unless it is quoted."""
        found = [
            position
            for position, (index, cells) in enumerate(zip(columns, split.cells, strict=True))
            if holds(cells, "NA") and index in self._whole._missing_text
        ]
        if not found:
            return split
        cells = bare = split.cells
        if b'"NA"' in block:
            bare = splitter.split(block.replace(b'"NA"', b'"NA?"')).cells
        nulled = (cells.to_series(at).set((bare.to_series(at) == "NA").fill_null(False), None) for at in found)
        return replace(split, cells=cells.with_columns(nulled))

    def _batch(self, splitter: Splitter, block: bytes, split: Split, line: int) -> TextBatch:
        may_join = split.may_join and (split.lines > split.cells.height or not block.endswith(b"\n"))
        if may_join and self._options.multiline is None:
            self._report_joined_rows(block, line)
        offsets = cache(lambda: splitter.offsets(block, split))  # only needed for messages
        bad_rows = [BadRow(position, row.cells, self._too_long(row, line)) for position, row in split.too_long]
        cells = unmark(split.cells) if b"'" in block else split.cells
        return TextBatch(cells, lambda row: self._locate(line + offsets()[row]), bad_rows)

    def _report_joined_rows(self, block: bytes, line: int) -> None:
        if (found := joined_rows(block, self._layout.dialect, len(self._layout.names))) is None:
            return
        first, last = line + found.first + 1, line + found.last + 1
        if found.are_rows:
            raise DataError(
                f"{self._locate(first - 1)}: a quote opens here and closes in line {last}, but each of these lines "
                "looks like a row; set `multiline: false` to read them as rows, or `multiline: true` for one row"
            )
        note = f"took lines {first} to {last} for one row, since a quote opens in one and closes in the other"
        self._joined = self._joined or [note]

    def _too_long(self, record: CsvRecord, line: int) -> str:
        count, separator = len(self._layout.names), self._layout.dialect.separator
        extra = separator.join(record.cells[count:])
        advice = (
            f"Quote cells that hold {separator!r}, "
            f"or set `separator:`, `rejects:` or, if this line is the header, `skip: {line + record.line}`"
        )
        return (
            f"{self._locate(line + record.line)}: {len(record.cells)} values, but the header has {count} "
            f"(left over: {quote_value(extra)}). {'. '.join(filter(None, [self._layout.advice, advice]))}"
        )

    def _unclosed(self, line: int, problem: str) -> DataError:
        advice = 'within quotes, write a quote as "", or set `multiline: false` to keep a lone one as text'
        return DataError(f"{self._locate(line)}: a quote opens and {problem}; {advice}")

    def _locate(self, lines_above: int) -> str:
        return f"{self.label}, line {lines_above + 1}"
