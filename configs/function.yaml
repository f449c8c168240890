description: A Python function as a step.
strategies: [function.py]
pipeline:
  - read: data/books.csv
  - limit: 2
  - add_slug: {column: title}
  - select: [id, slug]
