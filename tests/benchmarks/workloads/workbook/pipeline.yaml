pipeline:
  - read: rows.parquet
  - write: out/rows.xlsx
