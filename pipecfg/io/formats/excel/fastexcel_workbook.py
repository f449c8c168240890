"""Reads a workbook's cells with fastexcel, which is the only reader for xlsb and ods files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.formats.excel.cells import CELL_SCHEMA, Cells, Kind, Workbook, check_extent, format_number

if TYPE_CHECKING:
    from fastexcel import DType, ExcelSheet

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
        # As text, numbers are rounded to nine places; as numbers, the text 12 is 12; as booleans, all text is null.
        cells = self._texts(name)
        for kind, dtype in (("float", pl.Float64()), ("boolean", pl.Boolean())):
            with self._explain_errors():
                sheet = self._book.load_sheet(name, header_row=None, skip_rows=0, dtypes=cast("DType", kind))
                values = _grid_to_cells(sheet.to_polars(), _first_column(sheet), kind, dtype)
            cells = cells.join(values, on=["row", "column"], how="left", maintain_order="left")
        found = [(row, column, *_cell_text(*values)) for row, column, *values in cells.iter_rows()]
        return Cells(pl.DataFrame(found, CELL_SCHEMA, orient="row"))

    def _texts(self, name: str) -> pl.DataFrame:
        with self._explain_errors():
            sheet = self._book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            check_extent(f"{self._label}, sheet '{name}'", sheet.height, sheet.width)
            texts, errors = sheet.to_arrow_with_errors()
        left = _first_column(sheet)
        listed = _grid_to_cells(pl.DataFrame(texts), left, "text", pl.String()).filter(pl.col("text") != "")
        failed = [
            (error.position[0] + 1, error.position[1] + left, _ERRORS.get(match[1], "#VALUE!"))
            for error in (errors.errors if errors else ())
            if (match := re.search(r"Error\((\w+)\)", error.detail))
        ]
        return pl.concat([listed, pl.DataFrame(failed, listed.schema, orient="row")])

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


def _cell_text(text: str, number: float | None, as_boolean: bool | None) -> tuple[str, int]:
    if number is not None and as_boolean is not None:
        return (text, Kind.PLAIN) if text in ("true", "false") else (format_number(number), Kind.NUMBER)
    if re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?", text):
        return re.sub("^(1899-12-31|1904-01-01) | 00:00:00$", "", text), Kind.PLAIN  # a bare time falls on day 0
    return text, Kind.STRING
