import json

from pyspark.sql import SparkSession
from pyspark.sql import functions as f

SCHEMAS = {
    "lineitem": """l_orderkey long, l_partkey long, l_suppkey long, l_linenumber long, l_quantity double,
        l_extendedprice double, l_discount double, l_tax double, l_returnflag string, l_linestatus string,
        l_shipdate date, l_commitdate date, l_receiptdate date, l_shipinstruct string, l_shipmode string,
        l_comment string""",
    "orders": """o_orderkey long, o_custkey long, o_orderstatus string, o_totalprice double, o_orderdate date,
        o_orderpriority string, o_clerk string, o_shippriority long, o_comment string""",
    "customer": """c_custkey long, c_name string, c_address string, c_nationkey long, c_phone string,
        c_acctbal double, c_mktsegment string, c_comment string""",
}
SETTINGS = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.memory": "4g",
    "spark.sql.shuffle.partitions": "4",
}

spark = SparkSession.builder.master("local[*]").config(map=SETTINGS).getOrCreate()
lineitem, orders, customer = (spark.read.csv(f"data/{name}.csv", each, header=True) for name, each in SCHEMAS.items())
joined = lineitem.join(orders, lineitem.l_orderkey == orders.o_orderkey)
joined = joined.join(customer, orders.o_custkey == customer.c_custkey)
revenue = joined.groupBy("c_mktsegment", "o_orderpriority").agg(
    f.sum(f.col("l_extendedprice") * (1 - f.col("l_discount"))).alias("revenue"), f.count("*").alias("lines")
)
print(json.dumps([row.asDict() for row in revenue.orderBy("c_mktsegment", "o_orderpriority").collect()]))
jvm = spark.sparkContext._gateway.proc
spark.stop()
jvm.communicate()  # its time and memory count only if it is waited for
