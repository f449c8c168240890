import sys
from pathlib import Path

import duckdb

query, *tables = sys.argv[1:]
for table in tables:
    duckdb.sql(f"create view {table} as from 'data/{table}.parquet'")
duckdb.sql(Path(query).read_text()).write_parquet("out/answer.parquet")
