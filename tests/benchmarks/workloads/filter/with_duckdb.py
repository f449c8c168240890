import json
import sys

import duckdb

work, file = sys.argv[1:]
options = {"semicolons.csv": ", decimal_separator = ','", "missing.csv": ", nullstr = 'NA'"}.get(file, "")
lines = f"read_csv('data/{file}'{options})" if file.endswith(".csv") else f"'data/{file}'"

if work == "write":
    duckdb.sql(f"copy (from {lines} where l_quantity < 25 and l_shipdate >= date '1995-01-01') to 'out/lines.parquet'")
else:
    totals = duckdb.sql(f"""
        select l_returnflag, l_linestatus, sum(l_quantity) as quantity,
            sum(l_extendedprice * (1 - l_discount)) as revenue, avg(l_discount) as discount, count(*) as lines
        from {lines} where l_shipdate <= date '1998-09-02' group by all order by all
    """)
    print(json.dumps([dict(zip(totals.columns, row, strict=True)) for row in totals.fetchall()]))
