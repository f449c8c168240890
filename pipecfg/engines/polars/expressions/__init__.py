"""Computes typed column expressions with Polars."""

from pipecfg.engines.polars.expressions.failures import explain
from pipecfg.engines.polars.expressions.frames import aggregate, keep, select

__all__ = ["aggregate", "explain", "keep", "select"]
