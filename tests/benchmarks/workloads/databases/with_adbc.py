"""A Parquet file into a new table, in batches, by a binary COPY."""

import os

import pyarrow as pa
from adbc_driver_postgresql import dbapi
from pyarrow.parquet import ParquetFile

file = ParquetFile("data/orders.parquet")
with dbapi.connect(os.environ["POSTGRES"]) as connection, connection.cursor() as cursor:
    cursor.adbc_ingest("by_adbc", pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches()))
    connection.commit()
