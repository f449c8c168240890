environment:
  file: lineitem.xlsx
pipeline:
  - read: data/${file}
  - write: out/rows.parquet
