"""Where a column comes from: `tracing` follows the plan, and `report` puts it into words."""
