description: A column for each branch.
pipeline:
  - read: data/loans.csv
  - pivot: {index: book_id, columns: branch, values: days, aggregate: sum}
