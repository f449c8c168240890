import sys

import polars as pl

variant = sys.argv[1]
lineitem, orders, customer = (pl.scan_csv(f"data/{name}.csv") for name in ("lineitem", "orders", "customer"))
if variant == "right":
    joined = customer.join(orders, left_on="c_custkey", right_on="o_custkey")
    joined = joined.join(lineitem, left_on="o_orderkey", right_on="l_orderkey")
else:
    joined = lineitem.join(orders, left_on="l_orderkey", right_on="o_orderkey")
    joined = joined.join(customer, left_on="o_custkey", right_on="c_custkey")
revenue = joined.group_by("c_mktsegment", "o_orderpriority").agg(
    revenue=(pl.col("l_extendedprice") * (1 - pl.col("l_discount"))).sum(), lines=pl.len()
)
if variant != "unsorted":
    revenue = revenue.sort("c_mktsegment", "o_orderpriority")
print(revenue.collect(engine="streaming").write_json())
