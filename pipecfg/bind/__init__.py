"""Binding: from a step's name and arguments to a call of a Python function."""
