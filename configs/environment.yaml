description: Values that a caller can change. Try it with --set branch=south.
environment:
  branch: north
  since: 2025-03-05
pipeline:
  - read: data/loans.csv
  - filter: branch = ${branch} and lent >= ${since}
  - select: [book_id, lent]
