"""From YAML to an immutable model that knows its lines."""
