"""The loop behind `per: record`."""
