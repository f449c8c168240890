"""`python variants.py FOLDER` saves the folder's lineitem.csv in the other forms that the workloads read."""

import sys
from pathlib import Path

import polars as pl
from sheets import save_sheet

SMALL_FILES, SMALL_ROWS = 5_000, 100
JSON_LINES = 1_500_000
SHEET_ROWS = {"lineitem.xlsx": 200_000, "large.xlsx": 1_000_000}
SHEET_COLUMNS = ["l_orderkey", "l_partkey", "l_quantity", "l_extendedprice", "l_discount"]
SHEET_COLUMNS += ["l_returnflag", "l_shipdate", "l_receiptdate", "l_shipmode", "l_comment"]

folder = Path(sys.argv[1])
lines = pl.scan_csv(folder / "lineitem.csv", try_parse_dates=True)
lines.sink_parquet(folder / "lineitem.parquet")
lines.sink_csv(folder / "quoted.csv", quote_style="always")
lines.sink_csv(folder / "semicolons.csv", separator=";", decimal_comma=True)
lines.head(JSON_LINES).sink_ndjson(folder / "lineitem.jsonl")
for name, count in SHEET_ROWS.items():
    save_sheet(lines.select(SHEET_COLUMNS).head(count).collect(), folder / name)

# A fifth of each of these columns is missing, in no pattern that a processor could predict.
gaps = ["l_quantity", "l_extendedprice", "l_discount", "l_tax", "l_shipdate", "l_receiptdate"]
dice = pl.col("l_orderkey") * 8 + pl.col("l_linenumber")
lines.with_columns(
    *(pl.when(dice.hash(seed) % 5 > 0).then(name) for seed, name in enumerate(gaps)),
    pl.col("l_comment", "l_shipinstruct").str.replace_many({"e": "é", "u": "ü", "O": "Ö"}),
).sink_csv(folder / "missing.csv", null_value="NA")

(folder / "small").mkdir(exist_ok=True)
for number, rows in enumerate(lines.head(SMALL_FILES * SMALL_ROWS).collect().iter_slices(SMALL_ROWS)):
    rows.write_csv(folder / "small" / f"{number:04}.csv")
(folder / "variants").touch()
