"""Runs a user's statements in one transaction."""

import re
from collections.abc import Sequence
from pathlib import Path

from pipecfg.errors import UsageError
from pipecfg.io.databases.database import Writable
from pipecfg.io.databases.parameters import bind_parameters, split_statements
from pipecfg.io.databases.receipts import commit_once
from pipecfg.protocols import Receipt, Sql

_ENDS_TRANSACTION = re.compile(r"(begin|start|commit|end|abort|rollback(?!.*\bto\b)|prepare\s+transaction)\b", re.I)


def statements_of(sql: Sql) -> list[Sql]:
    if not (statements := split_statements(sql)):
        raise UsageError("'sql' holds no statement")
    for word in filter(None, (_ENDS_TRANSACTION.match(each.pieces[0]) for each in statements)):
        raise UsageError(f"the statements are one transaction already; leave out '{word[0]}'", word[0])
    return statements


def run_statements(url: str, folder: Path, statements: Sequence[Sql], receipt: Receipt | None) -> None:
    def change(database: Writable) -> None:
        dialect = database.connection.dialect
        for each in statements:
            text, values = bind_parameters(each, dialect.name, dialect.paramstyle)
            with database.execute(text, *map(database.parameter, values)) as result:
                for _ in result if result.returns_rows else ():  # SQLite does the work as the rows are fetched
                    pass

    commit_once(url, folder, "", receipt, change)
