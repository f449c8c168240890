"""Finds a config's faults before it runs."""
