"""The distributed engine. Spark moves and groups the rows; where its meaning is not ours, its workers run Polars."""
