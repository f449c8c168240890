"""Serves a folder's three tables from S3 on loopback, until its input closes. It prints the endpoint when ready.

The server reads a whole object to answer for a range, so each table is cut into files of 32 MB, as in many lakes.
"""

import logging
import sys
from itertools import count
from pathlib import Path

import boto3
from moto.server import ThreadedMotoServer

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
client = boto3.client("s3", endpoint_url=endpoint)
client.create_bucket(Bucket="data")
for table in ("lineitem", "orders", "customer"):
    with Path(sys.argv[1], f"{table}.csv").open("rb") as file:
        header, numbers = file.readline(), count()
        while rows := file.read(32 << 20) + file.readline():
            client.put_object(Bucket="data", Key=f"{table}/part-{next(numbers):03}.csv", Body=header + rows)
print(endpoint, flush=True)
sys.stdin.read()
server.stop()
