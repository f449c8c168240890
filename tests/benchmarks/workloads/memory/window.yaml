environment: {memory: 500MB}
execution: {memory: "${memory}"}
pipeline:
  - read: data/lineitem.csv
  - derive:
      running: sum(l_extendedprice) over (partition by l_partkey order by l_shipdate)
      place: row_number() over (partition by l_partkey order by l_shipdate)
  - write: out/rows.parquet
