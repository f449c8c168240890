pipeline:
  - use: 1
