"""Keeps secrets out of messages, and served configs inside their folder."""
