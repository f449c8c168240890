import polars as pl

totals = (
    pl.scan_csv("data/lineitem.csv")
    .group_by("l_orderkey")
    .agg(revenue=(pl.col("l_extendedprice") * (1 - pl.col("l_discount"))).sum(), parts=pl.col("l_partkey").n_unique())
)
bad, *_ = pl.collect_all(
    [
        totals.select((pl.col("revenue") <= 0).sum()),
        totals.sink_parquet("out/totals.parquet", lazy=True),
        totals.filter(pl.col("parts") >= 7).sink_csv("out/large.csv", lazy=True),
    ],
    engine="streaming",
)
assert bad.item() == 0
