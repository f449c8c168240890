"""Past runs. `recording` has a `listener` follow a run, passes its notes through `masking`, and saves them in `runs`."""
