"""Column lineage: `tracer` follows a column through the plan, and `report` formats what it finds."""
