"""Past runs: `recording` has a `listener` follow one, and saves its notes, after `masking`, in `runs`."""
