execution: {memory: 1GB}
pipeline:
  - read: data/lineitem.csv
  - sort: [l_shipdate, l_partkey]
  - write: out/sorted.parquet
