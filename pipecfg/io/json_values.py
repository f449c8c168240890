"""Values that `json.dumps` does not know."""

from datetime import date, time
from decimal import Decimal

from pipecfg.protocols import Table


def json_default(value: object) -> object:
    """Return the value in a form that JSON has, without changing it."""
    match value:
        case Table():
            return value.to("records")
        case date() | time():
            return value.isoformat()
        case Decimal() if value.is_finite() and value == int(value):
            return int(value)
        case Decimal() if Decimal(repr(float(value))) == value:
            return float(value)
        case Decimal():
            raise ValueError(f"{value} would lose digits; cast it to text")
    if hasattr(value, "tolist") and not hasattr(value, "index"):  # NumPy's numbers and arrays; a Series has labels too
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
