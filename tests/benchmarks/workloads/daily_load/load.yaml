environment:
  database: ${secret('DATABASE')}
pipeline:
  - read: {database: "${database}", table: orders}
    incremental: updated_at
  - write: {database: "${database}", table: by_pipecfg.orders, mode: upsert, key: id, new_columns: add}
