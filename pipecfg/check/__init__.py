"""Compiles a config: finds every fault, the columns after each step, and which job depends on which."""
