"""A package that extends pipecfg with a table step, a strategy that writes, and a format."""

import polars as pl

from pipecfg.plugins import Format, LazyTable, WritePath, atomic_path, find_column, plan, strategy


@strategy(lazy=True)
def top(input: LazyTable, by: str) -> LazyTable:
    """Keep the row with the greatest value of a column."""
    return input.then(lambda rows: plan.Limit(plan.Sort(rows, [plan.Order(find_column(by, rows.columns), True)]), 1))


@strategy(passes_on=True)
def dump(input: LazyTable, path: WritePath) -> LazyTable:
    """Write the table as CSV."""
    with atomic_path(path) as temporary:
        input.to("polars").write_csv(temporary)
    return input


def shout(text):
    return text.upper()


feather = Format("feather", read=pl.read_ipc, write=pl.DataFrame.write_ipc)
