"""Several sheets as one table of text."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace

import polars as pl

from pipecfg.errors import UsageError
from pipecfg.io.inference.renames import renamed_headers, suspected_renames
from pipecfg.io.inference.sheets import Sheet, TextBatch, make_frame
from pipecfg.io.read_options import ReadOptions
from pipecfg.io.scanner import CellFormat
from pipecfg.tables.columns import TEXT

SAMPLED_SHEETS = 16


class SheetStack:
    """Sheets stacked by column name, with columns for their partitions and, if asked for, their labels."""

    def __init__(self, sheets: Sequence[Sheet], options: ReadOptions) -> None:
        self._nulls, self._source = list(options.nulls), options.source
        headers = renamed_headers([sheet.names for sheet in sheets], options)
        self._sheets = [
            (sheet, {name: position for position, name in enumerate(header)})
            for sheet, header in zip(sheets, headers, strict=True)
        ]
        self.suspected_renames = suspected_renames([sheet.place for sheet in sheets], headers, options)
        partitions = (sheet.partition for sheet in sheets)
        self.names = list(dict.fromkeys(name for names in (*headers, *partitions) for name in names))
        if options.source in self.names:
            raise UsageError(
                f"there is a column '{options.source}' already; give `source` another name", options.source
            )
        if options.source is not None:
            self.names.append(options.source)
        self.has_several_sheets = len(sheets) > 1
        self.text_columns = {
            header[index] for sheet, header in zip(sheets, headers, strict=True) for index in sheet.text_columns
        }
        self.ambiguous_marks = "".join(sorted({mark for sheet in sheets for mark in sheet.ambiguous_marks}))

    def batches(
        self, names: Sequence[str], verbatim: Collection[str] = (), formats: Mapping[str, CellFormat] = {}
    ) -> Iterator[TextBatch]:
        formats = {name: each._replace(nulls=(*each.nulls, *self._nulls)) for name, each in formats.items()}
        for sheet, positions in self._sheets:
            own = [name for name in names if name in positions]
            texts = [positions[name] for name in own if name in verbatim]
            typed = {positions[name]: formats[name] for name in own if name in formats}
            for batch in sheet.typed_batches([positions[name] for name in own], texts, typed):
                yield self._complete(batch, sheet, own, names)

    def notes(self) -> list[str]:
        """Say for each sheet what was left out or assumed, if anything."""
        notes = []
        for sheet, _ in self._sheets:
            left_out = [f"left out {' and '.join(sheet.left_out)}"] if sheet.left_out else []
            if said := [*left_out, *sheet.assumed]:
                notes.append(f"{sheet.place}: {', '.join(said)}")
        return notes

    def each_sheet(self) -> Iterator["SheetStack"]:
        for sheet, positions in self._sheets:
            stack = copy(self)
            stack._sheets, stack.ambiguous_marks = [(sheet, positions)], sheet.ambiguous_marks
            yield stack

    def sample(self) -> tuple[pl.DataFrame, bool]:
        """Return the first rows of the first sheets and of those with a new column, and whether that is all."""
        frames: list[pl.DataFrame] = []
        seen: set[str] = set()
        whole = True
        for sheet, positions in self._sheets:
            if len(frames) < SAMPLED_SHEETS or not seen.issuperset(positions):
                batch, is_all = sheet.sample()
                frames.append(self._complete(batch, sheet, list(positions), self.names).cells)
                seen.update(positions)
                whole &= is_all
        return pl.concat(frames), whole and len(frames) == len(self._sheets)

    def spans(self, size: int | None) -> Iterator["SheetStack"]:
        for sheet, positions in self._sheets:
            for span in sheet.spans(size):
                stack = copy(self)
                stack._sheets = [(span, positions)]
                yield stack

    def _complete(self, batch: TextBatch, sheet: Sheet, own: Sequence[str], names: Sequence[str]) -> TextBatch:
        columns = dict(zip(own, batch.cells, strict=True))
        if self._nulls:
            for name, cells in columns.items():
                if cells.dtype == TEXT:
                    columns[name] = cells.set(cells.str.strip_chars().is_in(self._nulls).fill_null(False), None)
        constants = {**sheet.partition, **({} if self._source is None else {self._source: sheet.label})}
        height = batch.cells.height
        for name in names:
            if name not in columns:
                columns[name] = pl.Series([constants.get(name) or None], dtype=TEXT).new_from_index(0, height)
        bad_rows = []
        for row in batch.bad_rows:
            cells_by_name = constants | dict(zip(self._header_of(sheet), row.cells, strict=False))
            bad_rows.append(row._replace(cells=[cells_by_name.get(name) or "" for name in names]))
        return replace(
            batch, cells=make_frame([columns[name].alias(name) for name in names], height), bad_rows=bad_rows
        )

    def _header_of(self, sheet: Sheet) -> Collection[str]:
        return next(positions for each, positions in self._sheets if each is sheet)
