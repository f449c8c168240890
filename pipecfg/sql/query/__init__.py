"""Compiles a SELECT: `syntax` parses it, `planner` binds it to a `BoundSelect`, and `builder` builds the plan."""
