"""The lazy table: what table strategies build, and how it is computed."""
