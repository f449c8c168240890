pipeline:
  - read:
      database: ${secret('MYSQL')}
      table: orders
  - write: out/orders.parquet
