"""`python to_parquet.py CSV PARQUET`"""

import sys
from pathlib import Path

import polars as pl

source, target = sys.argv[1:]
partial = Path(f"{target}.partial")
pl.scan_csv(source, try_parse_dates=True).sink_parquet(partial)
partial.rename(target)
