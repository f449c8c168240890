"""Values to JSON and back. Only those are taken that come back exactly as they were, and hold no secret."""

from collections.abc import Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from pipecfg.protocols import Table
from pipecfg.security.redaction import Secrets
from pipecfg.state.cache.digests import Uncacheable

_FROM_TEXT: dict[str, Any] = {"date": date.fromisoformat, "datetime": datetime.fromisoformat, "Decimal": Decimal}
MAX_DEPTH = 100
MAX_NUMBERS = 1_000_000  # in an array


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
        if kind is tuple:
            return {"tuple": self(list(value), depth)}
        if kind.__module__ == "numpy" and _is_numbers(value):
            return {"numpy": [value.dtype.str, kind.__name__ == "ndarray", self(value.tolist(), depth)]}
        if kind is dict:
            return {"dict": [[self(key, depth + 1), self(item, depth + 1)] for key, item in value.items()]}
        if kind in (date, datetime, Decimal) and repr(_FROM_TEXT[kind.__name__](str(value))) == repr(value):
            return {kind.__name__: self(str(value))}
        if isinstance(value, Table):
            return self._table(value)
        if kind.__module__.partition(".")[0] == "pandas" and (packed := self._pandas(value)):
            return packed
        raise Uncacheable(f"the result holds a {kind.__name__}, which would not come back exactly as it is")

    def _pandas(self, value: Any) -> object:
        import pandas as pd

        from pipecfg.state.cache.parquet import packed_pandas

        kind = type(value)
        if kind not in (pd.DataFrame, pd.Series, pd.Timestamp):
            return None
        frame = (
            value if kind is pd.DataFrame else (value if kind is pd.Series else pd.Series([value])).to_frame("values")
        )
        about, content = packed_pandas(frame, self._secrets.spellings)
        self.tables.append(content)
        name = self(value.name) if kind is pd.Series else None
        return {"pandas": [kind.__name__, len(self.tables) - 1, about["dtypes"], name]}

    def _table(self, table: Any) -> object:
        from pipecfg.state.cache.parquet import packed_table

        if table not in self._packed:
            about, content = packed_table(table, self._secrets.spellings)
            self._packed[table] = {"table": [len(self.tables), about]}
            self.tables.append(content)
        return self._packed[table]


def _is_numbers(value: Any) -> bool:
    import numpy as np

    is_plain = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_plain and value.dtype.kind in "biuf" and value.itemsize <= 8 and 0 < value.size <= MAX_NUMBERS


def unpacked(value: Any, tables: Sequence[bytes]) -> Any:
    if isinstance(value, list):
        return [unpacked(item, tables) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dict":
        return dict(unpacked(content, tables))
    if kind == "tuple":
        return tuple(unpacked(content, tables))
    if kind == "numpy":
        import numpy as np

        dtype, is_array, numbers = content
        return np.array(numbers, dtype) if is_array else np.dtype(dtype).type(numbers)
    if kind == "pandas":
        from pipecfg.state.cache.parquet import unpacked_pandas

        shape, place, dtypes, name = content
        frame = unpacked_pandas(tables[place], dtypes)
        if shape == "DataFrame":
            return frame
        return frame["values"].rename(unpacked(name, tables)) if shape == "Series" else frame["values"].iloc[0]
    if kind == "table":
        from pipecfg.state.cache.parquet import unpacked_table

        return unpacked_table(content[1], tables[content[0]])
    return _FROM_TEXT[kind](content)
