import duckdb

duckdb.sql("""
    create table totals as
    select l_orderkey, sum(l_extendedprice * (1 - l_discount)) as revenue, count(distinct l_partkey) as parts
    from 'data/lineitem.csv' group by all
""")
assert duckdb.sql("select count(*) from totals where revenue <= 0").fetchall() == [(0,)]
duckdb.sql("copy totals to 'out/totals.parquet'")
duckdb.sql("copy (from totals where parts >= 7) to 'out/large.csv'")
