"""Reads text by its value, with the code that types a file's cells."""

from functools import partial

import polars as pl

from pipecfg.engines.polars.expressions.base import CallSite
from pipecfg.engines.polars.expressions.errors import fail_if_null
from pipecfg.tables.columns import type_name


def _try_read_text(site: CallSite, text: pl.Expr, *_: pl.Expr) -> pl.Expr:
    from pipecfg.io.inference.by_value import read_text

    read = partial(read_text, dtype=site.type, convention=site.constant(1), unit=site.constant(2))
    return text.map_batches(lambda cells: read(cells), site.type, is_elementwise=True)


def _read_text(site: CallSite, text: pl.Expr, *_: pl.Expr) -> pl.Expr:
    from pipecfg.io.inference.spellings import trimmed

    value = site.share(_try_read_text(site, text))
    return fail_if_null(value, trimmed(pl.when(value.is_null()).then(text)), type_name(site.type))


def _spells_value(site: CallSite, text: pl.Expr) -> pl.Expr:
    from pipecfg.io.inference.spellings import trimmed

    return trimmed(text).is_not_null()


FUNCTIONS = {"read_text": _read_text, "try_read_text": _try_read_text, "spells_value": _spells_value}
