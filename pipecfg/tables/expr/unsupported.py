"""The errors of pipecfg's own compiler that are no fault yet, since DuckDB may accept the SQL."""

from pipecfg.errors import ColumnTypeError, UsageError


class Unsupported(UsageError):
    """The compiler cannot compute this. If DuckDB refuses it too, this message is shown."""


class UnknownSyntax(Unsupported):
    """The compiler does not know this at all. If DuckDB refuses it, DuckDB's message is shown."""


class NoOverload(Unsupported, ColumnTypeError):
    """The compiler has the function, but not for these types."""
