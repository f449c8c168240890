environment: {memory: 500MB}
execution: {memory: "${memory}"}
pipeline:
  - read: data/lineitem.csv
  - distinct
  - write: out/rows.parquet
