pipeline:
  - read: data/orders.parquet
  - write:
      database: ${secret('POSTGRES')}
      table: by_pipecfg
