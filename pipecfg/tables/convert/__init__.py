"""Converts between tables and users' records and pandas frames."""
