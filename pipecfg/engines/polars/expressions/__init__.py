"""Computes typed column expressions with Polars."""

from pipecfg.engines.polars.expressions.compiler import aggregate, filter_rows, select
from pipecfg.engines.polars.expressions.errors import explain

__all__ = ["aggregate", "explain", "filter_rows", "select"]
