strategies: [steps.py]
pipeline:
  - read: data/orders.csv
  - add_tax
  - write: out/orders.parquet
