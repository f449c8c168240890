description: One job uses another's result. An anti join finds the books that nobody borrowed.
pipeline:
  - loans:
      - read: data/loans.csv
  - never_lent:
      - read: data/books.csv
      - join: {table: "context:loans", on: {id: book_id}, how: anti}
      - select: title
