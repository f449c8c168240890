pipeline:
  - read:
      database: ${secret('POSTGRES')}
      query: select * from orders where orderkey > ${0}
  - write: out/orders.parquet
