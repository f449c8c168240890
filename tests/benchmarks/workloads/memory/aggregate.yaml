environment: {memory: 500MB}
execution: {memory: "${memory}"}
pipeline:
  - read: data/lineitem.csv
  - aggregate:
      by: [l_partkey, l_shipdate]
      revenue: sum(l_extendedprice * (1 - l_discount))
      comment: max(l_comment)
      lines: count(*)
  - write: out/rows.parquet
