"""Every kind of target, for tests that hold for all of them."""

import json

import pytest

from tests.databases.conftest import mysql, postgres  # noqa: F401 - fixtures

TYPED = {"types", "fixed_columns"}
KINDS = {
    "csv": ({"path": "t.csv"}, {"fixed_columns"}),
    "jsonl": ({"path": "t.jsonl"}, set()),
    "parquet": ({"path": "t.parquet"}, TYPED | {"records"}),
    "folder": ({"path": "t/"}, TYPED | {"records"}),
    "partitions": ({"path": "t", "partition_by": "k"}, TYPED | {"records"}),
    "csv partitions": ({"path": "t", "partition_by": "k", "format": "csv"}, set()),
    "delta": ({"path": "t", "format": "delta"}, TYPED | {"records"}),
    "delta partitions": ({"path": "t", "format": "delta", "partition_by": "k"}, TYPED | {"records"}),
    "sqlite": ({"database": "sqlite:///shop.db", "table": "t"}, TYPED),
    "postgres": ({"database": None, "table": "t"}, TYPED),
    "duckdb": ({"database": "duckdb:///shop.duckdb", "table": "t"}, TYPED | {"records"}),
    "mysql": ({"database": None, "table": "t"}, TYPED),
}


class Target:
    """A target that does not exist yet."""

    def __init__(self, project, request, kind, where="disk"):
        self.project, self.place, self.engine = project, dict(KINDS[kind][0]), "spark" if where == "spark" else "polars"
        if kind in ("postgres", "mysql"):
            self.place["database"] = request.getfixturevalue(kind).url
        if where == "s3":
            self.place["path"] = f"{request.getfixturevalue('s3').url}/{self.place['path']}"

    def write(self, rows, *steps, **options):
        config = json.dumps({"pipeline": [*steps, {"write": self.place | options}, {"use": {"value": 0}}]})
        self.project.result(config, input=rows, engine=self.engine)

    def rows(self, *order):
        place = {name: self.place[name] for name in ("path", "database", "table") if name in self.place}
        return self.project.json(json.dumps({"pipeline": [{"read": place}, {"sort": list(order)}]}))


def elsewhere(*values):
    """The parameters of a slow test on Spark or on S3, which the last value names."""
    return pytest.param(*values, marks=[pytest.mark.slow, *[pytest.mark.spark] * (values[-1] == "spark")])
