"""Typed column expressions: the tree that SQL is compiled to and that engines compute."""
