"""Computes typed column expressions with Polars."""

from pipecfg.tables.engines.polars.expressions.failures import explain
from pipecfg.tables.engines.polars.expressions.frames import aggregate, keep, select

__all__ = ["aggregate", "explain", "keep", "select"]
