description: One row for each group.
pipeline:
  - read: data/loans.csv
  - aggregate:
      by: branch
      loans: count(*)
      longest: max(days)
