import json
import sys

import duckdb

lineitem, orders, customer = (f"'data/{name}.csv'" for name in ("lineitem", "orders", "customer"))
if sys.argv[1] == "right":
    joined = f"{customer} join {orders} on c_custkey = o_custkey join {lineitem} on o_orderkey = l_orderkey"
else:
    joined = f"{lineitem} join {orders} on l_orderkey = o_orderkey join {customer} on o_custkey = c_custkey"
revenue = duckdb.sql(f"""
    select c_mktsegment, o_orderpriority, sum(l_extendedprice * (1 - l_discount)) as revenue, count(*) as lines
    from {joined} group by all order by all
""")
print(json.dumps([dict(zip(revenue.columns, row, strict=True)) for row in revenue.fetchall()]))
