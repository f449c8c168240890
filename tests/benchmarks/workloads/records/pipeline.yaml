strategies: [steps.py]
pipeline:
  - read: data/orders.csv
  - label:
    per: record
  - write: out/orders.csv
