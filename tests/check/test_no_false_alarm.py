"""Every random pipeline that runs also passes `check`, with the columns that `check` predicted."""

import random

import polars as pl
import pytest

from pipecfg import PipelineContext
from tests.strategies.chains import random_chain


def same(table: pl.DataFrame):
    return table


@pytest.mark.parametrize("seed", range(1000, 1080))
def test_check_predicts_the_columns(seed, tmp_path):
    chain = random_chain(seed)
    for name, table in chain.tables.items():
        table.write_parquet(tmp_path / f"{name}.parquet")
    jobs = {name: [{"read": str(tmp_path / f"{name}.parquet")}] for name in chain.tables}
    jobs["result"] = [*jobs.pop("input"), *chain.steps]
    if hidden := seed % 2:  # a function somewhere hides the columns
        steps = (chance := random.Random(seed)).choice(list(jobs.values()))
        steps.insert(chance.randint(1, len(steps)), "same")

    with PipelineContext({"pipeline": [{name: steps} for name, steps in jobs.items()]}) as pc:
        pc.register(same)
        predicted = pc.check().all_jobs[-1].output
        result = pc.execute().raw["result"]
    assert result.known_rows == chain.expected().height
    if not hidden or getattr(predicted, "certain", False):
        assert list(predicted.type_names().items()) == list(result.type_names().items())
        assert dict(result.to("polars").schema) == dict(predicted.columns)
    elif not getattr(predicted, "open", True):
        assert list(predicted.type_names()) == list(result.type_names())
