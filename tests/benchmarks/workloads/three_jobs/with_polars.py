import sys

import polars as pl

lineitem, orders, customer = (pl.scan_csv(f"{sys.argv[1]}/{name}.csv") for name in ("lineitem", "orders", "customer"))
revenue = (
    lineitem.join(orders, left_on="l_orderkey", right_on="o_orderkey")
    .join(customer, left_on="o_custkey", right_on="c_custkey")
    .group_by("c_mktsegment", "o_orderpriority")
    .agg(revenue=(pl.col("l_extendedprice") * (1 - pl.col("l_discount"))).sum(), lines=pl.len())
    .sort("c_mktsegment", "o_orderpriority")
)
print(revenue.collect(engine="streaming").write_json())
