"""Runs a config's `tests`."""
