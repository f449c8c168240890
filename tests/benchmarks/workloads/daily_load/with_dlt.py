"""The same load with dlt, set up for speed: Arrow batches, and CSV files for COPY."""

import os

import dlt
from dlt.sources.sql_database import sql_table

url = os.environ["DATABASE"]
orders = sql_table(
    url.replace("postgresql:", "postgresql+psycopg2:"),
    "orders",
    backend="pyarrow",
    incremental=dlt.sources.incremental("updated_at"),
)
pipeline = dlt.pipeline("orders", "state", destination=dlt.destinations.postgres(url), dataset_name="by_dlt")
pipeline.run(orders, write_disposition="merge", primary_key="id", loader_file_format="csv")
