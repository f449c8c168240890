description: Every page of an API goes into a database. A second run updates the rows.
environment:
  api: http://127.0.0.1:8000
pipeline:
  - request:
      url: ${api}/books
      params: {limit: 2}
      records: books
      next: {param: after, from: paging.cursor}
  - write: {database: "sqlite:///library.db", table: books, mode: upsert, key: id}
