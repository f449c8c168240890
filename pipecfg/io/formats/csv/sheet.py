"""One CSV file as a sheet of text cells."""

from codecs import BOM_UTF8
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache

from pipecfg.errors import DataError
from pipecfg.io.files import File
from pipecfg.io.formats.csv.formulas import unmark, unmark_name
from pipecfg.io.formats.csv.layout import find_layout
from pipecfg.io.formats.csv.parser import CsvRecord
from pipecfg.io.formats.csv.splitter import Split, Splitter
from pipecfg.io.formats.registry import suffix_of
from pipecfg.io.inference import lines
from pipecfg.io.inference.messages import quote_value
from pipecfg.io.inference.sheets import BadRow, Sheet, TextBatch
from pipecfg.io.inference.source import TextSource
from pipecfg.io.parallel import map_ahead
from pipecfg.io.read_options import SUFFIX_SEPARATORS, ReadOptions
from pipecfg.io.scanner import CellFormat

HEAD_BYTES = 256 << 10  # from which the layout is found
SAMPLE_BYTES = 256 << 10  # from which types are guessed
BLOCK_BYTES = 4 << 20


def open_csv(label: str, files: Sequence[File], options: ReadOptions) -> TextSource:
    return TextSource(label, [CsvSheet(file, options) for file in files], options)


class CsvSheet(Sheet):
    def __init__(self, file: File, options: ReadOptions) -> None:
        self.label, self.partition = file.label, file.partition
        self._text = lines.TextFile(file, options.encoding)
        suffix_separator = SUFFIX_SEPARATORS.get((options.format or suffix_of(file.name)).lower())
        self._layout = find_layout(file.label, self._head(options.skip or 0), options, suffix_separator)
        self.names, self.ambiguous_marks = list(map(unmark_name, self._layout.names)), self._layout.ambiguous_marks

    def batches(self, columns: Sequence[int], verbatim: Collection[int] = ()) -> Iterator[TextBatch]:
        return self.typed_batches(columns, verbatim, {})

    def typed_batches(
        self, columns: Sequence[int], verbatim: Collection[int], formats: Mapping[int, CellFormat]
    ) -> Iterator[TextBatch]:
        return self._batches(Splitter(self._layout, columns, formats), self._body(BLOCK_BYTES))

    def sample(self) -> tuple[TextBatch, bool]:
        columns = range(len(self.names))
        splitter, blocks = Splitter(self._layout, columns), self._body(SAMPLE_BYTES)
        block, following = next(blocks, b"") + next(blocks, b""), next(blocks, None)
        split = splitter.split_fast(block) or splitter.split_strict(block)[0]
        return self._batch(splitter, block, split, self._layout.lines), following is None and not split.rest

    def spans(self, size: int | None) -> Sequence[Sheet]:
        """Split at line ends. A range that ends inside quotes raises, so if none does, each began with a row."""
        sheets: list[Sheet] = []
        for text in self._text.spans(size and max(size, self._layout.start + len(BOM_UTF8))):
            sheet = copy(self)
            sheet._text, sheet._layout = text, replace(self._layout, start=0) if sheets else self._layout
            sheets.append(sheet)
        return sheets

    def _head(self, skip: int) -> str:
        head, wanted = b"", skip + 10
        for block in self._text.blocks(HEAD_BYTES):
            head += block
            wanted -= block.count(b"\n") or block.count(b"\r")
            if wanted <= 0 and len(head) > HEAD_BYTES // 2:
                break
        return head.decode()

    def _body(self, size: int) -> Iterator[bytes]:
        """Yield the blocks of text below the header."""
        above = self._layout.start
        for block in self._text.blocks(size):
            if len(block) > above:
                yield block[above:]
            above = max(0, above - len(block))

    def _batches(self, splitter: Splitter, blocks: Iterable[bytes]) -> Iterator[TextBatch]:
        line, rest = self._layout.lines, b""
        # Blocks are split ahead on the bet that each begins with a row.
        for block, split in map_ahead(lambda block: (block, splitter.split_fast(block)), blocks):
            if rest:
                block = rest + block
                split = splitter.split_fast(block)
            split = split or splitter.split_strict(block)[0]
            yield self._batch(splitter, block, split, line)
            if split.unclosed is not None:
                raise self._unclosed(line + split.unclosed, "is not closed at the end of a cell")
            line, rest = line + split.lines, split.rest
            if len(rest) > lines.MAX_ROW_BYTES:
                raise self._unclosed(line, f"is not closed within the limit of {lines.MAX_ROW_BYTES >> 20} MB a row")
        if rest:
            raise self._unclosed(line, "is never closed")

    def _batch(self, splitter: Splitter, block: bytes, split: Split, line: int) -> TextBatch:
        offsets = cache(lambda: splitter.split_strict(block)[1])  # only needed for messages
        bad_rows = [BadRow(position, row.cells, self._too_long(row, line)) for position, row in split.too_long]
        return TextBatch(unmark(split.cells), lambda row: self._locate(line + offsets()[row]), bad_rows)

    def _too_long(self, record: CsvRecord, line: int) -> str:
        count, separator = len(self.names), self._layout.dialect.separator
        extra = separator.join(record.cells[count:])
        return (
            f"{self._locate(line + record.line)}: {len(record.cells)} values, but the header has {count} "
            f"(left over: {quote_value(extra)}). Quote cells that hold {separator!r}, "
            f"or set `separator:`, `rejects:` or, if this line is the header, `skip: {line + record.line}`"
        )

    def _unclosed(self, line: int, problem: str) -> DataError:
        return DataError(f'{self._locate(line)}: a quote opens and {problem}; within quotes, write a quote as ""')

    def _locate(self, lines_above: int) -> str:
        return f"{self.label}, line {lines_above + 1}"
