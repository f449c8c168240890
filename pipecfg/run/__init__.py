"""Runs a config: find each step's strategy, bind its arguments, call it, store the result."""
