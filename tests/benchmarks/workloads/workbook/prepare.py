"""Make the table that both sides write: 100,000 rows of 10 columns, with numbers, dates and text."""

import polars as pl

COLUMNS = ["l_orderkey", "l_partkey", "l_quantity", "l_extendedprice", "l_discount"]
COLUMNS += ["l_returnflag", "l_shipdate", "l_receiptdate", "l_shipmode", "l_comment"]

pl.scan_csv("data/lineitem.csv", try_parse_dates=True).select(COLUMNS).head(100_000).sink_parquet("rows.parquet")
