"""Any result as JSON: a table as a list of objects, dates as ISO text, decimals as numbers with all their digits."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any

from pipecfg.bind.values import as_table, is_tabular
from pipecfg.protocols import Table
from pipecfg.spec.scalars import as_text

_encode = json.JSONEncoder(ensure_ascii=False).encode


def to_json(value: Any) -> str:
    """
    >>> print(to_json({"day": date(2024, 1, 31), "sum": Decimal("0.30"), "ratio": math.nan}))
    {"day": "2024-01-31", "sum": 0.30, "ratio": "NaN"}
    """
    match value:
        case _ if type(value).__name__ in ("NAType", "NaTType"):  # pandas' nulls
            return "null"
        case float() | Decimal() if not math.isfinite(value):  # JSON has no such numbers, and they are not null
            return f'"{_encode(float(value))}"'
        case None | str() | int() | float():
            return _encode(value)
        case Decimal():
            return f"{value:f}"
        case date() | time():
            return _encode(value.isoformat())
        case bytes():
            from pipecfg.tables.printing import format_bytes

            return _encode(format_bytes(value))
        case Mapping():
            return "{" + ", ".join(f"{_encode(as_text(key))}: {to_json(item)}" for key, item in value.items()) + "}"
        case list() | tuple() | set() | frozenset():
            return f"[{', '.join(map(to_json, value))}]"
    if isinstance(value, Table) or is_tabular(value):
        from pipecfg.tables.printing import printable

        return "[" + ",\n ".join(map(to_json, printable(as_table(value).to("polars")).to_dicts())) + "]"
    if is_dataclass(value) and not isinstance(value, type):
        return to_json(asdict(value))
    for method in ("model_dump", "tolist"):  # pydantic's models; NumPy's numbers and arrays
        if hasattr(value, method):
            return to_json(getattr(value, method)())
    return _encode(str(value))
