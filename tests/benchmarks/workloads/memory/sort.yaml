environment: {memory: 500MB}
execution: {memory: "${memory}"}
pipeline:
  - read: data/lineitem.csv
  - sort: [l_shipdate, l_partkey]
  - write: out/rows.parquet
