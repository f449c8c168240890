"""What outlasts a run: its history, and the cache."""
