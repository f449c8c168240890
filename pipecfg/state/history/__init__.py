"""The history of runs. `runs.History` reads and writes it, and `recording.Recording` adds a run as it happens."""
