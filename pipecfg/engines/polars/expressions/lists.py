"""List functions. Positions count from 1, or from the end if negative."""

import polars as pl

from pipecfg.engines.polars.expressions.base import CallSite, Implementation, method
from pipecfg.tables.columns import INTEGER


def item_at(items: pl.Expr, position: pl.Expr) -> pl.Expr:
    position = position.clip(-(2**31), 2**31)
    return items.list.get(pl.when(position > 0).then(position - 1).when(position < 0).then(position), null_on_oob=True)


def _slice(site: CallSite, items: pl.Expr, first: pl.Expr, last: pl.Expr) -> pl.Expr:
    length = items.list.len().cast(INTEGER)
    start = site.share(pl.when(first < 0).then(length + first).otherwise(first - 1).clip(0))
    count = site.share((pl.when(last < 0).then(length + last + 1).otherwise(last).clip(0) - start).clip(0))
    return pl.when(count.is_not_null()).then(items.list.slice(start.fill_null(0), count.fill_null(0)))


def _contains(site: CallSite, items: pl.Expr, item: pl.Expr) -> pl.Expr:
    if site.arguments[1].type == pl.Null:
        return pl.when(items.list.len() == 0).then(False)
    return pl.when(item.is_not_null() | (items.list.len() == 0)).then(items.list.contains(item))


def _join(_: CallSite, items: pl.Expr, separator: pl.Expr) -> pl.Expr:
    non_null = items.list.drop_nulls()
    return pl.when((non_null.list.len() > 0) | (items.list.len() == 0)).then(non_null.list.join(separator))


FUNCTIONS: dict[str, Implementation] = {
    "list_value": lambda _, *items: pl.list(items),
    "list_extract": lambda _, items, position: item_at(items, position),
    "list_slice": _slice,
    "list_contains": _contains,
    "list_concat": lambda site, *lists: pl.concat_list(items.fill_null(pl.lit([], site.type)) for items in lists),
    "list_sort": lambda _, items: items.list.sort(nulls_last=True),
    "list_reverse": method("list.reverse"),
    "list_distinct": lambda _, items: items.list.drop_nulls().list.unique(maintain_order=True),
    "array_to_string": _join,
}
