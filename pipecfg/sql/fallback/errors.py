"""Puts DuckDB's refusals in the terms of pipecfg's other faults."""

import re
from collections.abc import Iterable

from pipecfg.engines.duckdb.database import DuckError
from pipecfg.errors import UsageError
from pipecfg.tables.columns import unknown_column
from pipecfg.tables.expr.unsupported import NoOverload, UnknownSyntax, Unsupported

_UNKNOWN_COLUMN = re.compile(r'(?:Referenced column|have a column named|^Column) (?:"(.+?)"|(\S+) not found)')
_ABOUT_TYPES = re.compile(r"argument types|explicit (type )?cast|Cannot (compare|mix|combine)|best candidate")


def fault_of(error: DuckError, columns: Iterable[str] = ()) -> UsageError:
    """Return the fault for a query that DuckDB refuses. `columns` are the names that it could have used."""
    headline, *details = (line.strip() for line in error.reason.splitlines())
    if (missing := _UNKNOWN_COLUMN.search(headline)) and re.search("not (found|exist|have)", headline):
        return unknown_column(missing[1] or missing[2], columns)
    if headline.startswith("syntax error"):
        return UnknownSyntax(f"broken SQL: {headline}")
    word = re.search(r"""["'](\w+)|with name (\w+)""", headline)
    near = word and (word[1] or word[2])
    if "exists in the" in headline:
        return UsageError(f"'{near}' needs an extension of DuckDB, and none is ever loaded", near)
    message = "\n".join([headline, *details[:6]])
    return (NoOverload if _ABOUT_TYPES.search(headline) else Unsupported)(message, near)
