"""Computes with DuckDB what pipecfg's own compiler lacks. The library is imported at first use."""
