"""Lets an expression that is bound several times, and on other machines, read the clock only once."""

from collections.abc import Callable
from contextvars import ContextVar

from pipecfg.tables.columns import Columns
from pipecfg.tables.expr.tree import Expression

_readings: ContextVar[dict[str, Expression]] = ContextVar("clock_readings")


def read_clock(function: str, reading: Expression) -> Expression:
    """Return the constant for a function such as `now`: this reading, unless the clock has been stopped."""
    return _readings.get({}).setdefault(function, reading)


class StoppedClock:
    """Binds an expression with the times that it had when it was first bound."""

    def __init__(self, bind: Callable[[Columns], Expression]) -> None:
        self._bind, self._readings = bind, dict[str, Expression]()

    def __call__(self, columns: Columns) -> Expression:
        token = _readings.set(self._readings)
        try:
            return self._bind(columns)
        finally:
            _readings.reset(token)
