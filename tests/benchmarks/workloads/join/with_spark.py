import io
import json
import os
import sys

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
USED = {
    "lineitem": ["l_orderkey", "l_extendedprice", "l_discount"],
    "orders": ["o_orderkey", "o_custkey", "o_orderpriority"],
    "customer": ["c_custkey", "c_mktsegment"],
}
SETTINGS = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.memory": "4g",
    "spark.sql.shuffle.partitions": "4",
}


def from_disk(name, schema):
    return spark.read.csv(f"data/{name}.csv", schema, header=True)


def store():
    from pyarrow.fs import S3FileSystem

    return S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")


def from_store(name, schema):
    """PySpark comes without Hadoop's S3 connector, so the workers read with Arrow, and only the columns in use."""
    from pyarrow import csv, fs
    from pyspark.sql.pandas.types import to_arrow_schema

    used = spark.createDataFrame([], schema).select(USED[name]).schema
    types = to_arrow_schema(used)

    def read(batches):
        options = csv.ConvertOptions(column_types=types, include_columns=types.names)
        for path in (path for batch in batches for path in batch["path"].to_pylist()):
            with store().open_input_file(path) as file:
                yield from csv.read_csv(io.BytesIO(file.read()), convert_options=options).to_batches(65536)

    paths = [(each.path,) for each in store().get_file_info(fs.FileSelector(f"data/{name}"))]
    return spark.createDataFrame(paths, "path string").mapInArrow(read, used)


os.environ["PYSPARK_PYTHON"] = sys.executable
spark = SparkSession.builder.master("local[*]").config(map=SETTINGS).getOrCreate()
lineitem, orders, customer = map(from_store if "store" in sys.argv else from_disk, SCHEMAS, SCHEMAS.values())
joined = lineitem.join(orders, lineitem.l_orderkey == orders.o_orderkey)
joined = joined.join(customer, orders.o_custkey == customer.c_custkey)
revenue = joined.groupBy("c_mktsegment", "o_orderpriority").agg(
    f.sum(f.col("l_extendedprice") * (1 - f.col("l_discount"))).alias("revenue"), f.count("*").alias("lines")
)
print(json.dumps([row.asDict() for row in revenue.orderBy("c_mktsegment", "o_orderpriority").collect()]))
spark.stop()
