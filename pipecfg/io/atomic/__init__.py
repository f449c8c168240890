"""Outputs that are all or nothing."""
