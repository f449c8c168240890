"""Puts a ' before text that a spreadsheet would run, and takes it off again."""

import re

import polars as pl

# Text that has marks already gets one more, so that it reads back as it was.
_FORMULA = r"'*(?:=|[-+@](?s:.*)(?:\||[^\W\d]\w*\())"


def mark_name(name: str) -> str:
    """Return a column's name as a header has it.

    >>> [mark_name(text) for text in ("=1+1", "@SUM(A1)", "-cmd|x", "-5", "+49(30) 123", "@ann")]
    ["'=1+1", "'@SUM(A1)", "'-cmd|x", '-5', '+49(30) 123', '@ann']
    """
    return f"'{name}" if re.match(_FORMULA, name) else name


def unmark_name(name: str) -> str:
    return name[1:] if re.match(f"'{_FORMULA}", name) else name


def mark(rows: pl.LazyFrame, counts: list[int]) -> pl.LazyFrame:
    """Mark the formulas among names and cells. Their numbers are added to `counts` as the rows are computed."""

    def mark_cells(batch: pl.DataFrame) -> pl.DataFrame:
        for cells in batch.get_columns():
            if cells.dtype == pl.String and (found := cells.alias("").str.contains(f"^{_FORMULA}").sum()):
                counts.append(int(found))
                batch = batch.with_columns(cells.alias("").str.replace(f"^{_FORMULA}", "'$0").alias(cells.name))
        return batch

    rows = rows.with_columns((pl.selectors.categorical() | pl.selectors.enum()).cast(pl.String))
    schema = rows.collect_schema()
    if pl.String in schema.dtypes():
        rows = rows.map_batches(mark_cells, streamable=True, validate_output_schema=False)
    if names := {name: mark_name(name) for name in schema if mark_name(name) != name}:
        counts.append(len(names))
    return rows.rename(names)


def unmark(batch: pl.DataFrame) -> pl.DataFrame:
    """Take the marks off the text cells."""
    for cells in batch.get_columns():
        if cells.dtype == pl.String and cells.alias("").str.starts_with("'").any():
            batch = batch.with_columns(cells.alias("").str.replace(f"^'({_FORMULA})", "$1").alias(cells.name))
    return batch
