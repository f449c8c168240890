"""The cache skips work whose inputs have not changed. A stale hit is a wrong result, so doubtful work runs."""
