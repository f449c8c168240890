"""Reads a workbook's cells with fastexcel, which is the only reader for xlsb and ods files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.formats.excel.cells import (
    CELL_SCHEMA,
    NUMBER,
    PLAIN,
    STRING,
    Cells,
    Workbook,
    check_extent,
    format_number,
)

if TYPE_CHECKING:
    from fastexcel import ExcelSheet

_ERRORS = {"Div0": "#DIV/0!", "NA": "#N/A", "Name": "#NAME?", "Null": "#NULL!", "Num": "#NUM!", "Ref": "#REF!"}


class FastexcelWorkbook(Workbook):
    def __init__(self, label: str, content: bytes) -> None:
        import fastexcel

        self._label = label
        with self._explain_errors():
            self._book = fastexcel.read_excel(content)
        self.names = self._book.sheet_names

    def is_visible(self, name: str) -> bool:
        with self._explain_errors():
            return self._book.load_sheet(name, header_row=None, n_rows=0).visible == "visible"

    def cells(self, name: str) -> Cells:
        # As text, numbers are rounded to nine places; as numbers, the text 007 is 7. Together they tell the cell.
        texts = self._texts(name)
        with self._explain_errors():
            sheet = self._book.load_sheet(name, header_row=None, skip_rows=0, dtypes="float")
            numbers = _grid_to_cells(sheet.to_polars(), _first_column(sheet), "number", pl.Float64())
        both = texts.join(numbers, on=["row", "column"], how="left", maintain_order="left")
        found = [(row, column, *_cell_text(text, number)) for row, column, text, _, number in both.iter_rows()]
        return Cells(pl.DataFrame(found, CELL_SCHEMA, orient="row"))

    def _texts(self, name: str) -> pl.DataFrame:
        with self._explain_errors():
            sheet = self._book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            check_extent(f"{self._label}, sheet '{name}'", sheet.height, sheet.width)
            texts, errors = sheet.to_arrow_with_errors()
        listed = _grid_to_cells(pl.DataFrame(texts), _first_column(sheet), "text", pl.String()).filter(
            pl.col("text") != ""
        )
        failed = [
            (error.position[0] + 1, error.position[1] + _first_column(sheet), _ERRORS.get(match[1], "#VALUE!"), PLAIN)
            for error in (errors.errors if errors else ())
            if (match := re.search(r"Error\((\w+)\)", error.detail))
        ]
        return pl.concat(
            [listed.with_columns(kind=pl.lit(PLAIN, pl.Int8)), pl.DataFrame(failed, CELL_SCHEMA, orient="row")]
        )

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        from fastexcel import FastExcelError

        try:
            yield
        except BaseException as error:
            if not isinstance(error, FastExcelError) and type(error).__name__ != "PanicException":
                raise
            cause = str(error).partition("\n")[0]
            raise DataError(f"{self._label} is damaged, protected by a password, or no workbook ({cause})") from error


def _first_column(sheet: "ExcelSheet") -> int:
    """Return the number of the sheet's first column, since fastexcel leaves out the empty ones before it."""
    return next((column.absolute_index + 1 for column in sheet.selected_columns), 1)


def _grid_to_cells(grid: pl.DataFrame, left: int, name: str, dtype: pl.DataType) -> pl.DataFrame:
    """Turn a grid into a list of cells, each with its row and column."""
    rows = pl.int_range(1, grid.height + 1, dtype=pl.Int32, eager=True)
    schema = {"row": pl.Int32(), "column": pl.Int32(), name: dtype}
    columns = (
        pl.DataFrame({"row": rows, "column": position, name: cells}, schema)
        for position, cells in enumerate(grid, left)
    )
    return pl.concat([pl.DataFrame(schema=schema), *columns]).drop_nulls(name)


def _cell_text(text: str, number: float | None) -> tuple[str, int]:
    if number is not None and text == f"{number:.9f}".rstrip("0").rstrip("."):
        return format_number(number), NUMBER
    if re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?", text):
        return re.sub("^(1899-12-31|1904-01-01) | 00:00:00$", "", text), PLAIN  # a bare time falls on day 0
    return text, PLAIN if text in ("true", "false") else STRING
