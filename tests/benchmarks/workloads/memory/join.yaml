environment: {memory: 500MB}
execution: {memory: "${memory}"}
pipeline:
  - lineitem:
      - read: data/lineitem.csv
  - lines:
      - read: data/orders.csv
      - join: {table: "context:lineitem", on: {o_orderkey: l_orderkey}}
      - write: out/rows.parquet
