"""Values to JSON and back. Only those are taken that come back exactly as they were, and hold no secret."""

from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from pipecfg.protocols import Table
from pipecfg.run.secrets import Secrets
from pipecfg.state.cache.digests import Uncacheable

_FROM_TEXT: dict[str, Any] = {"date": date.fromisoformat, "datetime": datetime.fromisoformat, "Decimal": Decimal}
MAX_DEPTH = 100


class Packer:
    def __init__(self, secrets: Secrets) -> None:
        self.tables: list[bytes] = []
        self._secrets = secrets
        self._packed: dict[Table, object] = {}

    def __call__(self, value: Any, depth: int = 0) -> Any:
        """Each JSON object in the result has one key, which says what it stands for."""
        kind = type(value)
        if depth > MAX_DEPTH:
            raise Uncacheable("the result holds itself, or is nested too deeply")
        if value is None or kind is bool:
            return value
        if kind in (str, float) or (kind is int and value.bit_length() < 4096):
            if self._secrets.mask(text := str(value)) != text:
                raise Uncacheable("the result holds a secret")
            return value
        if kind is list:
            return [self(item, depth + 1) for item in value]
        if kind is dict:
            if any(type(key) is not str for key in value):
                raise Uncacheable("the result has keys that are not text, which JSON would change")
            return {"dict": [[self(key), self(item, depth + 1)] for key, item in value.items()]}
        if kind in (date, datetime, Decimal) and repr(_FROM_TEXT[kind.__name__](str(value))) == repr(value):
            return {kind.__name__: self(str(value))}
        if isinstance(value, Table):
            return self._table(value)
        raise Uncacheable(f"the result holds a {kind.__name__}, which would not come back exactly as it is")

    def _table(self, table: Any) -> object:
        from pipecfg.state.cache.parquet import packed_table

        if table not in self._packed:
            about, content = packed_table(table, self._secrets.spellings)
            self._packed[table] = {"table": [len(self.tables), about]}
            self.tables.append(content)
        return self._packed[table]


def unpacked(value: Any, tables: Sequence[bytes]) -> Any:
    if isinstance(value, list):
        return [unpacked(item, tables) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dict":
        return {key: unpacked(item, tables) for key, item in content}
    if kind == "table":
        from pipecfg.state.cache.parquet import unpacked_table

        return unpacked_table(content[1], tables[content[0]])
    return _FROM_TEXT[kind](content)
