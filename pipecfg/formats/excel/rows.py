"""A sheet's listed cells as rows, and without the rows and notes that are no part of its table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from pipecfg.formats.excel.cells import Kind, column_letters
from pipecfg.formats.inference.footer import LAST_ROWS, Place, first_column_beside, settle
from pipecfg.formats.inference.sheets import Row, column_names
from pipecfg.formats.inference.signs import Watch, count_apart, labels_in, texts_in
from pipecfg.formats.inference.sums import sure_sums
from pipecfg.formats.inference.unlike import find_unlike
from pipecfg.formats.options import ReadOptions

_MAX_SUMMED_ROWS = 5000  # of a sheet in which a sum with no other sign is looked for

Head = dict[int, dict[int, str]]  # text by row and column


def texts_by_row(listed: pl.DataFrame, rows: pl.Series) -> Head:
    texts: Head = {}
    for row, column, text, _ in listed.filter(pl.col("row").is_in(rows.implode())).sort("row", "column").iter_rows():
        texts.setdefault(row, {})[column] = text
    return texts


def as_rows(texts: Head, columns: Sequence[int], padded: bool = False) -> list[Row]:
    rows: list[Row] = []
    for number, cells in texts.items():
        last = columns[-1] if padded else max(cells)
        after_gap = bool(rows) and number - 1 not in texts
        rows.append(Row([cells.get(column, "") for column in columns if column <= last], after_gap))
    return rows


def without_notes_beside(names: dict[int, str], body: pl.DataFrame) -> tuple[dict[int, str], pl.DataFrame, list[str]]:
    """Return the names and the cells of the table alone, and the words for any notes to its right."""
    used = sorted({*names, *body["column"].unique()})
    if not used or used[-1] - used[0] < len(used):
        return names, body, []
    rows = texts_by_row(body, body["row"].unique().sort().head(LAST_ROWS))
    if (start := first_column_beside(names, list(rows.values()), used)) is None:
        return names, body, []
    own = {column: name for column, name in names.items() if column < start}
    return own, body.filter(pl.col("column") < start), [f"the notes from column {column_letters(start)} on"]


def without_unlike(
    body: pl.DataFrame, names: Mapping[int, str], place: Place, options: ReadOptions
) -> tuple[pl.DataFrame, list[str]]:
    """Return the cells of the rows that are data, and the words for the others."""
    numbers, columns = body["row"].unique().sort(), sorted({*names, *body["column"].unique()})
    first, last = (as_rows(texts_by_row(body, end), columns) for end in (numbers[:LAST_ROWS], numbers[-LAST_ROWS:]))
    apart = count_apart(last)
    watch, strings = Watch.of(first, len(columns)), body.filter(pl.col("kind") == Kind.STRING)
    among_values = strings.filter(pl.col("column").is_in([columns[at] for at in watch.columns]))["text"]
    has_odd_end = apart or watch.sees_start(first) or watch.sees_end(last)
    lacks_lead = 0 in watch.columns and (body["column"] == columns[0]).sum() < len(numbers)
    large = [columns[at] for at in watch.may_sum(first, last)] if len(numbers) <= _MAX_SUMMED_ROWS else []
    has_sums = large and sure_sums(_as_frame(body, numbers, large), range(len(large)))
    if not (has_odd_end or lacks_lead or has_sums or texts_in(among_values) or labels_in(strings["text"])):
        return body, []
    cells = _as_frame(body, numbers, columns)
    given = options.header if isinstance(options.header, tuple) else ()
    header = [*given, *(names.get(column, "") for column in columns[len(given) :])][: len(columns)]
    place = replace(place, names=column_names(place.sheet, header))
    unlike, said = settle(*find_unlike([cells], place.names, options, apart=apart), place, options)
    return body.filter(~pl.col("row").is_in(numbers.gather(unlike).implode())) if unlike else body, said


def _as_frame(body: pl.DataFrame, numbers: pl.Series, columns: Sequence[int]) -> pl.DataFrame:
    by_column = body.unique(["row", "column"], keep="last").partition_by("column", as_dict=True)
    align = partial(numbers.to_frame().join, on="row", how="left", maintain_order="left")
    return pl.DataFrame({str(column): align(by_column.get((column,), body.clear()))["text"] for column in columns})
