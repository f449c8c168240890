import sys
from datetime import date

import polars as pl

work, file = sys.argv[1:]
if file.endswith(".csv"):
    dates = dict.fromkeys(["l_shipdate", "l_commitdate", "l_receiptdate"], pl.Date)
    options = {"semicolons.csv": {"separator": ";", "decimal_comma": True}, "missing.csv": {"null_values": "NA"}}
    lines = pl.scan_csv(f"data/{file}", schema_overrides=dates, **options.get(file, {}))
elif file.endswith(".jsonl"):
    lines = pl.scan_ndjson(f"data/{file}", schema_overrides={"l_shipdate": pl.Date})
else:
    lines = pl.scan_parquet(f"data/{file}")

if work == "write":
    lines.filter(pl.col("l_quantity") < 25, pl.col("l_shipdate") >= date(1995, 1, 1)).sink_parquet("out/lines.parquet")
else:
    totals = (
        lines.filter(pl.col("l_shipdate") <= date(1998, 9, 2))
        .group_by("l_returnflag", "l_linestatus")
        .agg(
            quantity=pl.col("l_quantity").sum(),
            revenue=(pl.col("l_extendedprice") * (1 - pl.col("l_discount"))).sum(),
            discount=pl.col("l_discount").mean(),
            lines=pl.len(),
        )
        .sort("l_returnflag", "l_linestatus")
    )
    print(totals.collect(engine="streaming").write_json())
