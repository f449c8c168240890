"""Matches the rows of a staging table to those of the target.

Where a `key` is a mapping, it has each column's `key_function`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pipecfg.errors import DataError
from pipecfg.io.databases.database import Writable


def require_unique_keys(database: Writable, target: str, staging: str, key: Sequence[str]) -> None:
    """Raise `DataError` if a staged row's key is null or repeated."""
    for name in key:
        if nulls := database.execute(f"select count(*) from {staging} where {database.quote(name)} is null").scalar():
            raise DataError(f"the key '{name}' is null in {nulls:,} of the new rows")
    key_list = database.quote_all(key)
    # The first half has no rows, and lends the table's collations to the second.
    keys = f"select {key_list} from {target} where 1 = 0 union all select {key_list} from {staging}"
    duplicates = f"select {key_list} from ({keys}) as fresh group by {key_list} having count(*) > 1 limit 1"
    if repeated := database.execute(duplicates).first():
        shown = format_key(key, repeated)
        raise DataError(f"the key is repeated in the new rows ({shown}); keep one row for each, as `distinct` does")


def delete_flagged(database: Writable, target: str, staging: str, flag: str, key: Mapping[str, str]) -> None:
    """Delete the table's rows that have the key of a flagged row, and then the flagged rows."""
    present = ", ".join(f"present.{database.quote(name)}" for name in key)
    pairs = f"{staging} as fresh join {target} as present on {database.match_keys(staging, key)}"
    doomed = f"select {present} from {pairs} where fresh.{flag} = 1"
    database.execute(f"delete from {target} where ({database.quote_all(key)}) in ({doomed})")
    if kept := database.execute(doomed).first():
        raise DataError(f"a trigger or a policy keeps the row ({format_key(key, kept)}) from being deleted")
    database.execute(f"delete from {staging} where {flag} = 1")


def update_matches(database: Writable, target: str, staging: str, names: list[str], key: Mapping[str, str]) -> None:
    """Update the table's rows that have a staged row's key, and leave staged only the rows that are new.

    `on conflict` is not used, since it would need a unique index.
    """
    key_list = database.quote_all(key)
    if others := [name for name in names if name not in key]:
        database.update_from(target, staging, others, database.match_keys(staging, key))
    database.execute(f"delete from {staging} where ({key_list}) in ({matching_keys(database, target, staging, key)})")


def matching_keys(database: Writable, target: str, staging: str, key: Mapping[str, str]) -> str:
    """Return a SELECT of the staged keys that the table has."""
    columns = ", ".join(f"fresh.{database.quote(name)}" for name in key)
    return f"select {columns} from {staging} as fresh join {target} as present on {database.match_keys(staging, key)}"


def delete_partitions(database: Writable, target: str, staging: str, key: Mapping[str, str]) -> None:
    for condition in partition_conditions(database, staging, key):
        database.delete_rows(target, condition)


def partition_conditions(database: Writable, staging: str, key: Mapping[str, str]) -> Iterator[str]:
    """Yield conditions that together find the rows whose values of the `key` are a staged row's, null included."""
    values = [f"{function}({database.quote(name)})" for name, function in key.items()]
    null_tests = ", ".join(f"{value} is null" for value in values)
    for are_null in database.execute(f"select distinct {null_tests} from {staging}").all():
        nulls = [f"{value} is null" for value, is_null in zip(values, are_null, strict=True) if is_null]
        others = ", ".join(value for value, is_null in zip(values, are_null, strict=True) if not is_null)
        staged = f"select {others} from {staging} where {' and '.join(nulls) or '1 = 1'}"
        yield " and ".join([*nulls, f"({others}) in ({staged})"] if others else nulls)


def format_key(names: Iterable[str], values: Iterable[object]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in zip(names, values, strict=True))
