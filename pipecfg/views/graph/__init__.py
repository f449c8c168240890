"""A pipeline as a picture: `building` makes the `model`, which `dot` and `mermaid` render."""
