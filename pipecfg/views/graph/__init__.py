"""Draw a pipeline: `builder` makes the `model`, which `dot` and `mermaid` render."""
