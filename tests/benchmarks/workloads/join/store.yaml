pipeline:
  - lineitem:
      - read: s3://data/lineitem/
  - orders:
      - read: s3://data/orders/
  - customer:
      - read: s3://data/customer/
  - revenue:
      - use: context:lineitem
      - join: {table: "context:orders", on: {l_orderkey: o_orderkey}}
      - join: {table: "context:customer", on: {o_custkey: c_custkey}}
      - aggregate:
          by: [c_mktsegment, o_orderpriority]
          revenue: sum(l_extendedprice * (1 - l_discount))
          lines: count(*)
      - sort: [c_mktsegment, o_orderpriority]
