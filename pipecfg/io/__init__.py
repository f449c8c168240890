"""Reads and writes files, URLs and databases."""
