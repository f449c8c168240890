description: Choose rows and compute columns with SQL expressions.
pipeline:
  - read: data/loans.csv
  - filter: days > 21
  - derive:
      fine: (days - 21) * 0.5
  - select: [book_id, fine]
