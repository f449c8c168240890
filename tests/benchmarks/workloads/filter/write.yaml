environment:
  file: lineitem.csv
pipeline:
  - read: data/${file}
  - filter: l_quantity < 25 and l_shipdate >= date '1995-01-01'
  - write: out/lines.parquet
