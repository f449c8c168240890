"""The work in pandas, annotated as Hamilton requires."""

import pandas as pd


def joined(lineitem: pd.DataFrame, orders: pd.DataFrame, customer: pd.DataFrame, side: str) -> pd.DataFrame:
    if side == "right":
        table = customer.merge(orders, left_on="c_custkey", right_on="o_custkey")
        return table.merge(lineitem, left_on="o_orderkey", right_on="l_orderkey")
    table = lineitem.merge(orders, left_on="l_orderkey", right_on="o_orderkey")
    return table.merge(customer, left_on="o_custkey", right_on="c_custkey")


def revenue(joined: pd.DataFrame) -> pd.DataFrame:
    return (
        joined.assign(net=joined["l_extendedprice"] * (1 - joined["l_discount"]))
        .groupby(["c_mktsegment", "o_orderpriority"], as_index=False)
        .agg(revenue=("net", "sum"), lines=("net", "size"))
    )
