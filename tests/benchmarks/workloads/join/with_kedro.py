import sys

import nodes
from kedro.io import DataCatalog, MemoryDataset
from kedro.pipeline import Node, Pipeline
from kedro.runner import SequentialRunner
from kedro_datasets.pandas import CSVDataset

tables = ["lineitem", "orders", "customer"]
catalog = DataCatalog(
    {
        **{name: CSVDataset(filepath=f"data/{name}.csv", load_args={"engine": "pyarrow"}) for name in tables},
        "side": MemoryDataset(sys.argv[1]),
        "joined": MemoryDataset(copy_mode="assign"),
    }
)
pipeline = Pipeline([Node(nodes.joined, [*tables, "side"], "joined"), Node(nodes.revenue, "joined", "revenue")])
results = SequentialRunner().run(pipeline, catalog)
print(results["revenue"].load().to_json(orient="records"))
