"""Runs a pipeline without its effects: the stand-ins, and `trace` and `diff`, which tell what it would do."""
