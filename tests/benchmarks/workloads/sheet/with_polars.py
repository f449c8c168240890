import sys

import polars as pl

pl.read_excel(f"data/{sys.argv[1]}").write_parquet("out/rows.parquet")
