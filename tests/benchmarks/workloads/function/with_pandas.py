import sys

import pandas as pd
from steps import add_tax

orders = pd.read_csv("data/orders.csv", parse_dates=["o_orderdate"], engine=sys.argv[1])
add_tax(orders).to_parquet("out/orders.parquet")
