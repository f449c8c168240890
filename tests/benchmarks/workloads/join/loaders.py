import pandas as pd


def lineitem() -> pd.DataFrame:
    return pd.read_csv("data/lineitem.csv", engine="pyarrow")


def orders() -> pd.DataFrame:
    return pd.read_csv("data/orders.csv", engine="pyarrow")


def customer() -> pd.DataFrame:
    return pd.read_csv("data/customer.csv", engine="pyarrow")
