"""Values crossing between the run and the user's code. Each side gets its own copy of whatever can be changed."""

import copy
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from pipecfg.engines import spark_workers
from pipecfg.protocols import EngineSettings, Frame, Table, current_step, loaded_class
from pipecfg.spec.scalars import to_builtin

_SCALARS = frozenset([str, int, float, bool, bytes, type(None), date, datetime, time, timedelta, Decimal])
_only_scalars = _SCALARS.issuperset  # takes types, and tests them without a loop in Python
_FRAMES: dict[tuple[str, str], Frame] = {
    ("pandas", "DataFrame"): "pandas",
    ("polars", "DataFrame"): "polars",
    ("polars", "LazyFrame"): "lazy",
    ("pyarrow", "Table"): "arrow",
    ("pyspark.sql", "DataFrame"): "spark",
}


class Shared:
    """Wraps a resource, so that steps get the object itself and not a copy."""

    def __init__(self, resource: object) -> None:
        self.resource = resource

    def __str__(self) -> str:
        return f"a {type(self.resource).__name__}"


def frame_of(kind: object) -> Frame | None:
    """Return which table class this is, without importing any table library."""
    if isinstance(kind, type):
        for (library, name), frame in _FRAMES.items():
            if issubclass(kind, loaded_class(library, name)):
                return frame
    return None


def is_lazy(kind: object) -> bool:
    """Return whether the annotation is pipecfg's own lazy table class."""
    return isinstance(kind, type) and issubclass(kind, Table)


def is_one_shot(value: object) -> bool:
    """Return whether the value gives its items only once, as a generator does. An open file does not count."""
    return isinstance(value, Iterator) and not hasattr(value, "read")


def is_tabular(value: object) -> bool:
    """Return whether a table strategy can take this: a table, a Series, or a list of mappings."""
    if isinstance(value, list | tuple):
        return all(isinstance(row, Mapping) for row in value)
    series = loaded_class("pandas", "Series"), loaded_class("polars", "Series")
    return isinstance(value, (Table, *series)) or frame_of(type(value)) is not None


def from_user(value: object) -> Any:
    """Return a copy of a value from the user's code, as the run keeps it."""
    return value if type(value) in _SCALARS else _deep_map(value, _leaf_from_user)


def to_user(value: object) -> Any:
    """Return a copy of a value of the run, as the user's code gets it."""
    return value if type(value) in _SCALARS else _deep_map(value, _leaf_to_user)


def as_table(value: object) -> Table:
    if frame_of(type(value)) == "spark":
        return spark_workers(EngineSettings("spark")).from_dataframe(value)
    from pipecfg.tables.table import to_table

    return to_table(value)


def as_frame(table: Table, frame: Frame) -> Any:
    if frame != "spark":
        return table.to(frame)
    step = current_step.get()
    return spark_workers(step.pending.engine if step else EngineSettings()).to_dataframe(table)


def _leaf_from_user(value: Any) -> object:
    if _is_pandas_series(value):
        from pipecfg.tables.pandas_frames import inputs_of, with_inputs

        return with_inputs(value, inputs_of(value))
    return as_table(value) if frame_of(type(value)) else value


def _is_pandas_series(value: object) -> bool:
    return isinstance(value, loaded_class("pandas", "Series"))


def _leaf_to_user(value: Any) -> object:
    if isinstance(value, Table):
        return value.to("pandas")
    if isinstance(value, Shared):
        return value.resource
    if frame_of(type(value)):  # written into a config that is a Python mapping
        return as_table(value).to("pandas")
    if _is_pandas_series(value):
        from pipecfg.tables.pandas_frames import hand_on, inputs_of, series_to_frame

        hand_on(series_to_frame(value), inputs_of(value))
        return value.copy()
    if isinstance(value, loaded_class("polars", "Series")):
        return value.clone()
    return to_builtin(value)


def _leaf_for_store(value: Any) -> object:
    return value.for_store() if isinstance(value, Table) else _leaf_to_user(value)


def _deep_map(value: Any, leaf: Callable[[Any], object], seen: dict[int, Any] | None = None) -> Any:
    """Return a copy of nested lists, mappings, sets and tuples, with `leaf` applied to all but plain scalars."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is not dict and not isinstance(value, (list, dict, tuple, set, bytearray)):
        return leaf(value)
    seen = {} if seen is None else seen
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, tuple):
        if _only_scalars(map(type, value)):
            return value
        items = [_deep_map(item, leaf, seen) for item in value]
        return getattr(kind, "_make", tuple)(items) if kind is tuple or hasattr(value, "_make") else value
    result = seen[id(value)] = value.copy() if kind is dict or kind is list else copy.copy(value)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    if not _only_scalars(map(type, parts)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in _SCALARS:
                result[key] = _deep_map(item, leaf, seen)
    return result


def is_plain_data(value: Any, depth: int = 0) -> bool:
    """Return whether the value consists only of scalars, tables of them and Python's own containers."""
    if isinstance(value, Table) and frame_of(type(frame := getattr(value, "frame", None))) == "pandas":
        return {"object", "category"}.isdisjoint(dtype.name for dtype in getattr(frame, "dtypes", ()))
    if type(value) not in (list, tuple, set, dict) or depth > 20:
        return type(value) in _SCALARS or isinstance(value, Table)
    parts = [*value, *value.values()] if type(value) is dict else value
    return _only_scalars(map(type, parts)) or all(is_plain_data(part, depth + 1) for part in parts)


def tables_in(value: object) -> list[Table]:
    found: list[Table] = []
    _deep_map(value, lambda leaf: found.append(leaf) if isinstance(leaf, Table) else None)
    return found


def is_computed(value: object) -> bool:
    return all(table.computed for table in tables_in(value))


class View(Mapping[str, Any]):
    """A read-only mapping of the run's values, as the user's code gets them.

    A frame's index comes as columns, unless it is wanted `as_returned`.
    """

    def __init__(self, values: Mapping[str, Any], *, as_returned: bool = False) -> None:
        self.raw, self._leaf = values, _leaf_to_user if as_returned else _leaf_for_store

    def __getitem__(self, name: str) -> Any:
        return _deep_map(self.raw[name], self._leaf)

    def __contains__(self, name: object) -> bool:
        return name in self.raw

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def __len__(self) -> int:
        return len(self.raw)

    def __repr__(self) -> str:
        return f"<{', '.join(self.raw)}>"
