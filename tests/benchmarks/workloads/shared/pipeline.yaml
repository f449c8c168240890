pipeline:
  - totals:
      - read: data/lineitem.csv
      - aggregate:
          by: l_orderkey
          revenue: sum(l_extendedprice * (1 - l_discount))
          parts: count(distinct l_partkey)
      - check: {rules: [revenue > 0]}
      - write: out/totals.parquet
  - large:
      - use: context:totals
      - filter: parts >= 7
      - write: out/large.csv
