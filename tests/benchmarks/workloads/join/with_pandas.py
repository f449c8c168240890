"""pandas tuned by hand: no framework, and only the needed columns."""

import sys

import nodes
import pandas as pd

columns = {
    "lineitem": ["l_orderkey", "l_extendedprice", "l_discount"],
    "orders": ["o_orderkey", "o_custkey", "o_orderpriority"],
    "customer": ["c_custkey", "c_mktsegment"],
}
tables = {name: pd.read_csv(f"data/{name}.csv", engine="pyarrow", usecols=used) for name, used in columns.items()}
print(nodes.revenue(nodes.joined(**tables, side=sys.argv[1])).to_json(orient="records"))
