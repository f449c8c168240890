"""Calls HTTP APIs."""
