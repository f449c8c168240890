"""What the commits to a Delta Lake table have in common, whoever has written their files."""

from typing import Any
from urllib.parse import quote, unquote

import polars as pl

from pipecfg.errors import DataError
from pipecfg.protocols import Receipt


def application(receipt: Receipt) -> str:
    """Return the name under which a table records a run's write."""
    return f"pipecfg-{receipt.id}"


def begin(receipt: Receipt | None, *, must_be_next: bool) -> Any:
    """Return the properties of the commit that follows at once.

    `deltalake` lets an overwrite pass the files that others have added meanwhile, whatever their keys and types. So a
    commit that depends on what the table held `must_be_next` after the version that was read.
    """
    from deltalake import CommitProperties, Transaction

    if receipt:
        receipt.begin(application(receipt))
    transactions = [Transaction(application(receipt), 1)] if receipt else None
    return CommitProperties(app_transactions=transactions, max_commit_retries=0 if must_be_next else None)


def enable_types(table: Any, schema: Any) -> None:
    """Commit the feature that timestamps without a zone need, if the table is about to get its first."""
    from deltalake import TableFeatures

    if '"timestamp_ntz"' in schema.to_json() and "timestampNtz" not in (table.protocol().writer_features or ()):
        table.alter.add_feature(
            TableFeatures.TimestampWithoutTimezone,
            allow_protocol_versions_increase=True,
            commit_properties=begin(None, must_be_next=True),
        )


def check_removable(label: str, table: Any) -> None:
    """Refuse a table with a file whose removal `deltalake` would log under another spelling, so that its rows stay."""
    for path in pl.DataFrame(table.get_add_actions())["path"]:
        if quote(unquote(path), safe="/!$&'()+,:;=@") != path:
            raise DataError(
                f"deltalake cannot remove '{path}' from {label}, as the log spells that name; append to the table, "
                "write to a new one, or change it with the program that made it"
            )


def is_overtaken(table: Any, latest: Any) -> bool:
    """Return whether there has been a commit since `table` was opened. Each is None while there is no table."""
    return latest is not None and (table is None or latest.version() > table.version())
