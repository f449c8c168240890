pipeline:
  - totals:
      - read: data/lineitem.csv
      - aggregate:
          by: l_orderkey
          revenue: sum(l_extendedprice * (1 - l_discount))
          parts: count(distinct l_partkey)
      - write: out/totals.parquet
