"""Hands to DuckDB the expressions and queries that the compiler here lacks."""
