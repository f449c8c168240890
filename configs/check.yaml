description: Bad rows fail the run before anything is written. Try it with --set longest=21.
environment:
  longest: 30
pipeline:
  - read: data/loans.csv
  - check:
      not_null: [book_id, lent]
      rules: days between 1 and ${longest}
  - write: out/loans.parquet
  - aggregate: {checked: count(*)}
