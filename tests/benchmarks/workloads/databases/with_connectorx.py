"""A query's rows to Parquet. ConnectorX holds them all in memory, and Polars writes them."""

import os
import sys

import polars as pl

url, query = os.environ[sys.argv[1]].replace("+pymysql", ""), sys.argv[2]
pl.read_database_uri(query, url, engine="connectorx").cast({pl.Int32: pl.Int64}).write_parquet("out/orders.parquet")
