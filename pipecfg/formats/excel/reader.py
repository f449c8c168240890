"""Opens a workbook, and gives each of its sheets as a table of text cells."""

import io
import re
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import polars as pl
from toolz import groupby

from pipecfg.errors import DataError
from pipecfg.formats.archives import ALWAYS_ALLOWED_BYTES, MAX_EXPANSION
from pipecfg.formats.excel.cells import Area, Cells, Kind, Workbook, column_letters, with_labels_filled
from pipecfg.formats.excel.package import XlsxPackage, explain_damage
from pipecfg.formats.excel.rows import Head, as_rows, texts_by_row, without_notes_beside, without_unlike
from pipecfg.formats.excel.xlsx import FastexcelWorkbook, OdsWorkbook, XlsxWorkbook
from pipecfg.formats.inference import footer
from pipecfg.formats.inference.guess import TypeGuess
from pipecfg.formats.inference.header import (
    MAX_ROWS_ABOVE,
    ROWS_AHEAD,
    describe_head,
    find_header,
    names_labels,
    read_head,
)
from pipecfg.formats.inference.later_headers import MAX_GAPS, LaterHeaders, Spot
from pipecfg.formats.inference.sheets import DECIMAL_COMMA, BadRow, Row, Sheet, TextBatch, column_names, value_columns
from pipecfg.formats.options import ReadOptions
from pipecfg.formats.scans import make_frame
from pipecfg.scanner import CellFormat
from pipecfg.storage.files import File

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # an xls file, or the wrapping of an encrypted xlsx
_BARE_XLS = re.compile(rb"\x09[\0\2\4\x08][\4\6\x08\x10]\0")  # the first record of one without that wrapping

SPILL_BYTES = 1 << 20  # fewer cells than this are not worth a temporary file
_SORTED_ROWS = 20_000  # whose cells are sorted by column at a time
_HEAD_ROWS = MAX_ROWS_ABOVE + 30  # from which the header is found
_UNUSABLE = {
    Kind.UNCALCULATED: "no saved value",
    Kind.STALE: "a saved value from before pipecfg replaced a sheet that it uses",
}


def open_workbook(file: File, encoding: str | None = None) -> Workbook | None:
    """Open a workbook by its content. Return None for plain text, which many programs export under such names."""
    content = file.content()
    if content.startswith(_COMPOUND_FILE) or _BARE_XLS.match(content):
        if "EncryptedPackage".encode("utf-16-le") in content:
            raise DataError(f"{file.label} is protected by a password; save a copy without one")
        from pipecfg.formats.excel.xls import XlsWorkbook

        return XlsWorkbook(file.label, content, encoding)
    if content.startswith(b"PK"):
        with explain_damage(file.label):
            archive = zipfile.ZipFile(io.BytesIO(content))
            if sum(part.file_size for part in archive.infolist()) > max(
                ALWAYS_ALLOWED_BYTES, file.size * MAX_EXPANSION
            ):
                raise DataError(f"{file.label} expands to over {MAX_EXPANSION} times its size, which is the limit")
            if "content.xml" in archive.namelist():
                return OdsWorkbook(file.label, content, archive)
            if "xl/workbook.bin" in archive.namelist():
                return FastexcelWorkbook(file.label, content)
            return XlsxWorkbook(file.label, content, XlsxPackage(archive))
    if content[:1000].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith((b"<", b"MIME-Version")):
        raise DataError(f"{file.label} holds HTML or XML, not a workbook; open it in Excel and save it as xlsx")
    return None


class Worksheet(Sheet):
    def __init__(self, file: File, name: str, label: str, cells: Cells, options: ReadOptions) -> None:
        self.label, self.partition, self._options = label, file.partition, options
        self.place = f"{file.label}, sheet '{name}'"
        listed = cells.listed.filter(pl.col("row") > (options.skip or 0))
        written = cells.written if options.skip is None and options.header in (None, True) else None
        if not written:
            listed = _without_blank_rows(listed)
        if listed.is_empty() and not isinstance(options.header, tuple):
            raise DataError(f"{self.place} is empty" + " below the rows of `skip`" * bool(options.skip))
        header_names: dict[int, str] = {}
        self.left_out: list[str] = []
        self._header_rows = 0
        if written and not options.header_rows:  # nothing has to be inferred
            header_names = dict(listed.filter(pl.col("row") == written[0]).select("column", "text").iter_rows())
            listed = listed.filter(pl.col("row") > written[0])
            self.left_out += ["the title in row 1"] * (written[0] > 1)
        elif options.header in (None, True):
            header_names, listed = self._without_header(listed, cells.merges)
        totals = cells.totals if options.footer is None else ()
        listed = self._without_totals(listed, totals)
        if not written or options.footer:
            listed = self._without_footer(listed, header_names, cells.merges, is_judged=not written)
        self._columns = sorted({*header_names, *listed["column"].unique()})
        if isinstance(options.header, tuple):
            first = min(self._columns, default=1)
            self._columns = list(range(first, first + len(options.header)))
            header_names = dict(zip(self._columns, options.header, strict=True))
            too_long = _in_row_with(~pl.col("column").is_in(self._columns))
            self._too_long, listed = listed.filter(too_long), listed.filter(~too_long)
        else:
            self._too_long = listed.clear()
        self.names = column_names(self.place, [header_names.get(column, "") for column in self._columns])
        self._rows = listed["row"].unique().sort()
        if written and not options.header_rows and not options.footer:  # rows without values count too
            body = pl.int_range(written.start + 1, written.stop, dtype=pl.Int32, eager=True)
            body = body.filter(~body.is_in([rows[0] for rows, _ in totals]))
            self._rows = pl.concat([self._rows, body.alias("row")]).unique().sort()
        strings = listed.filter(pl.col("kind") == Kind.STRING, ~pl.col("text").is_in(list(options.nulls)))
        with_digits = strings.filter(pl.col("text").str.contains("[0-9]"))["column"].unique()
        texts = set(cells.written_text if written else with_digits)
        self.text_columns = {index: bool(written) for index, column in enumerate(self._columns) if column in texts}
        if strings["text"].str.contains(f"^{DECIMAL_COMMA.pattern}$").any():
            self.ambiguous_marks = ".,"
        self._no_cells = listed.clear()
        parts = listed.iter_slices(_SORTED_ROWS * max(len(self._columns), 10))  # one sort would take far more memory
        by_column = (part.sort("column", maintain_order=True) for part in parts)
        self._body: pl.DataFrame | Path = pl.concat([self._no_cells, *by_column])

    @cached_property
    def _by_column(self) -> dict[int, pl.DataFrame]:
        if isinstance(body := self._body, Path):
            with body.open("rb") as stream:
                body = pl.read_ipc(stream)
        # Slices share the body's memory.
        runs, slices, start = body["column"].rle().struct.unnest(), dict[int, list[pl.DataFrame]](), 0
        for length, column in runs.iter_rows():
            slices.setdefault(column, []).append(body.slice(start, length))
            start += length
        return {column: pl.concat(parts) for column, parts in slices.items()}

    def spill(self) -> None:
        """Move the cells to a temporary file until they are next needed."""
        if isinstance(self._body, pl.DataFrame) and self._body.estimated_size() > SPILL_BYTES:
            folder = tempfile.mkdtemp(prefix="pipecfg-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self._body.write_ipc(path := Path(folder, "cells"))
            self._body = path
            vars(self).pop("_by_column", None)

    def batches(
        self, columns: Sequence[int], verbatim: Collection[int], formats: Mapping[int, CellFormat]
    ) -> Iterator[TextBatch]:
        for index in columns:
            self._refuse_uncalculated(self._cells(index))
        yield self._batch(columns, verbatim)

    def sample(self) -> tuple[TextBatch, bool]:
        return self._batch(range(len(self.names)), ()), True

    def _without_header(self, listed: pl.DataFrame, merges: Sequence[Area]) -> tuple[dict[int, str], pl.DataFrame]:
        """Return the name of each column, and the cells below the names and any units."""
        head = texts_by_row(listed, listed["row"].unique().sort().head(_HEAD_ROWS))
        columns = sorted({column for cells in head.values() for column in cells})
        numbers, rows = list(head), as_rows(head, columns)
        index = find_header(rows) if self._options.skip is None else 0
        options = self._options
        if len(merged := _merged_rows(numbers, rows, index, merges)) > 1 and not options.header_rows:
            has_labels = all(0 not in rows[at].filled for at in merged) and names_labels(rows[merged[-1] + 1 :])
            index, options = merged[0], replace(options, header_rows=len(merged) + has_labels)
        found = read_head(rows, index, options, f"{self.place}, row {numbers[index]}", numbers[index] - 1)
        header = range(numbers[found.rows[0]], numbers[found.rows[-1]] + 1)
        self._refuse_uncalculated(listed.filter(pl.col("row").is_between(header[0], header[-1])))
        self.left_out += describe_head("row", numbers, found)
        self._header_rows = found.body - found.rows.start
        body = listed.filter(pl.col("row") > numbers[found.body - 1])
        names = {column: name for column, name in zip(columns, found.names, strict=False) if name}
        if any(merge.rows[0] in header for merge in merges):
            names = _header_names(head, header, merges, set(body["column"].unique()))
        if options.footer == 0:
            return names, body
        names, body, said = without_notes_beside(names, body)
        self.left_out += said
        above = body["row"].unique().sort()[: -options.footer if options.footer else None]
        return names, self._without_repeats(body, above, LaterHeaders(rows, found, options, "row"), columns)

    def _without_repeats(
        self, body: pl.DataFrame, numbers: pl.Series, later: LaterHeaders, columns: Sequence[int]
    ) -> pl.DataFrame:
        """Leave out those of the rows that repeat the header. Refuse a second table."""
        words = [line.cells[min(line.words)] for line in later.lines]
        alike = numbers.is_in(body.filter(pl.col("text").is_in(words))["row"].implode())
        starts = sorted({*alike.arg_true(), *(numbers.diff() > 1).arg_true().head(MAX_GAPS)})
        windows = [(numbers[max(at - later.max_titles - 1, 0) : at], numbers[at : at + ROWS_AHEAD]) for at in starts]
        texts = texts_by_row(body, pl.concat([numbers.clear(), *chain(*windows)]))
        rows = dict(zip(texts, as_rows(texts, columns), strict=True))
        repeats: list[int] = []
        for above, ahead in windows:
            spot = Spot(self.place, ahead.__getitem__, lambda first: int((body["row"].unique() >= first).sum()))
            titles = [rows[number] for number in above[-later.max_titles :]]
            if (count := later.repeat(titles, [rows[number] for number in ahead], spot)) is not None:
                repeats += [*above.tail(count), ahead[0]]
        self.left_out += [later.described] * bool(repeats)
        return body.filter(~pl.col("row").is_in(repeats)) if repeats else body

    def _without_footer(
        self, body: pl.DataFrame, names: Mapping[int, str], merges: Sequence[Area], is_judged: bool
    ) -> pl.DataFrame:
        """Leave out the notes at the end and the unlike rows, and fill in the merged labels."""
        numbers, count = body["row"].unique().sort(), self._options.footer
        if count is None:
            columns = sorted({*names, *body["column"].unique()})
            rows = as_rows(texts_by_row(body, numbers.tail(footer.LAST_ROWS)), columns, padded=True)
            count = footer.count_notes(rows, len(columns))
        if count > len(numbers):
            raise DataError(f"{self.place} has fewer rows than the {count:,} of `footer`")
        body = with_labels_filled(body.filter(pl.col("row") < numbers[-count]) if count else body, merges)
        if is_judged and self._options.footer != 0:
            place = footer.Place(self.place, "row", numbers.__getitem__, (), self._header_rows, count)
            body, said = without_unlike(body, names, place, self._options)
            self.left_out += said
        self.left_out += footer.describe_notes(count * (self._options.footer is None), "row")
        return body

    def _without_totals(self, body: pl.DataFrame, totals: Sequence[Area]) -> pl.DataFrame:
        """Leave out the rows that the sheet's own tables call their totals."""
        for columns, areas in groupby(lambda area: area.columns, totals).items():
            rows = [area.rows[0] for area in areas]
            many = f"the {len(rows):,} totals from row {rows[0]} on"
            self.left_out.append(many if rows[1:] else f"the total in row {rows[0]}")
            body = body.filter(~(pl.col("row").is_in(rows) & pl.col("column").is_between(columns[0], columns[-1])))
        return body

    def _cells(self, index: int) -> pl.DataFrame:
        return self._by_column.get(self._columns[index], self._no_cells)

    def _batch(self, columns: Sequence[int], verbatim: Collection[int]) -> TextBatch:
        texts = [self._texts(self._cells(index), index in verbatim).alias(str(index)) for index in columns]
        place, rows = self.place, self._rows
        return TextBatch(make_frame(texts, len(rows)), lambda index: f"{place}, row {rows[index]}", self._bad_rows())

    def _texts(self, cells: pl.DataFrame, verbatim: bool) -> pl.Series:
        """Return a column as text. Number cells are written so that they cannot be misread beside text cells."""
        text = number = pl.col("text")
        is_number = (pl.col("kind") == Kind.NUMBER) & ~text.is_in(list(self._options.nulls))
        if self._decimal_mark(cells.filter(pl.col("kind") != Kind.NUMBER)["text"]) == ",":
            number = text.str.replace(".", ",", literal=True)
        elif not verbatim:
            number = text.str.replace(r"^(-?[1-9][0-9]{0,2}\.[0-9]{3})$", "${1}0")  # 1.2340 has no thousands mark
        formatted = cells.select("row", pl.when(is_number).then(number).otherwise(text).alias("text"))
        if formatted["row"].equals(self._rows):
            return formatted["text"]
        formatted = formatted.unique("row", keep="last")
        return self._rows.to_frame().join(formatted, on="row", how="left", maintain_order="left")["text"]

    def _decimal_mark(self, typed: pl.Series) -> str:
        if self._options.decimal or not typed.str.contains(",", literal=True).any():
            return self._options.decimal or "."
        typed = typed.filter(~typed.str.strip_chars().is_in(list(self._options.nulls)))
        return "," if TypeGuess.start(self._options).learn(typed).spelling.convention == "," else "."

    def _bad_rows(self) -> list[BadRow]:
        rows = []
        for (row,), cells in self._too_long.sort("row", "column").group_by("row", maintain_order=True):
            texts = dict(cells.select("column", "text").iter_rows())
            problem = (
                f"{self.place}, row {row}: {texts[max(texts)]!r} in column {column_letters(max(texts))} "
                f"is beyond the {len(self.names)} names of `header`; add a name, or set `skip:` or `rejects:`"
            )
            rows.append(BadRow(self._rows.search_sorted(row), [texts.get(c, "") for c in self._columns], problem))
        return rows

    def _refuse_uncalculated(self, cells: pl.DataFrame) -> None:
        if (unusable := cells.filter(pl.col("kind").is_in(list(_UNUSABLE)))).height:
            row, column, _, kind = unusable.row(0)
            raise DataError(
                f"{self.place}, row {row}: the formula in {column_letters(column)}{row} has {_UNUSABLE[kind]}; "
                "recalculate the workbook in Excel or LibreOffice and save it"
            )


def _without_blank_rows(listed: pl.DataFrame) -> pl.DataFrame:
    texts = listed["text"]
    has_blanks = (texts.filter((texts < "!") | (texts > "~")).str.strip_chars() == "").any()
    return listed.filter(_in_row_with(pl.col("text").str.strip_chars() != "")) if has_blanks else listed


def _in_row_with(cell: pl.Expr) -> pl.Expr:
    return pl.col("row").is_in(pl.col("row").filter(cell).unique().implode())


def _merged_rows(numbers: Sequence[int], rows: Sequence[Row], header: int, merges: Sequence[Area]) -> list[int]:
    """Return the index of the header's row, with those of the rows that its cells are merged into."""
    top = bottom = numbers[header]
    for merge in merges:
        if numbers[header] in merge.rows and merge.rows[0] in numbers:
            top, bottom = min(top, merge.rows[0]), max(bottom, merge.rows[-1])
    found = [index for index, number in enumerate(numbers) if top <= number <= bottom]
    # A label that is merged down the side of the table does not make a header of the values beside it.
    has_values = any(rows[index].values and not rows[index].years for index in found if index > header)
    # Nor does a name that is merged down, unless the words beside it stand below a heading or above values.
    headed = set(rows[header].filled)
    columns = value_columns(rows[found[-1] + 1 :])
    has_names = any(
        rows[index].years or rows[index].words & columns or rows[index].words - headed
        for index in found
        if index > header
    )
    return [index for index in found if index <= header or (has_names and not has_values)]


def _header_names(head: Head, rows: range, merges: Sequence[Area], used: set[int]) -> dict[int, str]:
    """Return the words above each column, from top to bottom. A merged cell stands above all its used columns."""
    words: dict[int, list[str]] = {}
    header = {row: cells for row, cells in head.items() if row in rows}
    used = used.union(*header.values())
    for row, cells in header.items():
        spread = {
            column: cells.get(merge.columns[0], "")
            for merge in merges
            if merge.rows[0] == row
            for column in used.intersection(merge.columns)
        }
        for column, text in (spread | cells).items():
            if text.strip():
                words.setdefault(column, []).append(text.strip())
    return {column: " ".join(parts) for column, parts in words.items()}
