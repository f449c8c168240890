import pandas as pd

pd.read_parquet("rows.parquet").to_excel("out/rows.xlsx", index=False, engine="xlsxwriter")
