"""Compiles SQL text to expressions and plans."""
