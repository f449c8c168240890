"""Skipping work of which nothing has changed. A stale hit is a wrong result, so whatever is in doubt runs."""
