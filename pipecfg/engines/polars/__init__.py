"""The local engine: lazy, streaming Polars."""
