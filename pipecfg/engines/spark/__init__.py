"""The distributed engine. Spark moves and groups the rows; where its semantics differ, its workers run Polars."""
