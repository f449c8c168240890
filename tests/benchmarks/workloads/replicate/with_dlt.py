"""The same copy with dlt, set up for speed: Arrow batches, and Parquet or CSV files. It finds no deletions."""

import os

import dlt
from dlt.sources.sql_database import sql_database

source = sql_database(
    os.environ["SOURCE"].replace("postgresql:", "postgresql+psycopg2:"),
    table_names=["orders", "lineitem"],
    backend=os.environ["BACKEND"],
    backend_kwargs={"conn": os.environ["SOURCE"]} if os.environ["BACKEND"] == "connectorx" else None,
)
for table in source.resources.values():
    table.apply_hints(incremental=dlt.sources.incremental("updated_at"))
target = os.environ["TARGET"]
if target.startswith("duckdb"):
    destination, file_format = dlt.destinations.duckdb(target.removeprefix("duckdb:///")), "parquet"
else:
    destination, file_format = dlt.destinations.postgres(target), "csv"
pipeline = dlt.pipeline("shop", "state", destination=destination, dataset_name="by_dlt")
pipeline.run(source, write_disposition="merge", loader_file_format=file_format)
