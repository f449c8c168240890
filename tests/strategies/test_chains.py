import polars as pl
import pytest

from pipecfg import PipelineContext
from tests.strategies.chains import random_chain


def computed(chain, folder, engine):
    for name, table in chain.tables.items():
        table.write_parquet(folder / f"{name}.parquet", row_group_size=5)
    reads = {name: [{"read": str(folder / f"{name}.parquet")}] for name in chain.tables}
    result = [*reads.pop("input"), *chain.steps, {"write": str(folder / "out.parquet")}]
    jobs = [*({name: steps} for name, steps in reads.items()), {"result": result}]
    with PipelineContext({"pipeline": jobs}, engine=engine) as pc:
        pc.execute()
    return pl.read_parquet(folder / "out.parquet")


ON_SPARK = [pytest.param(seed, "spark", marks=pytest.mark.spark) for seed in range(15)]


@pytest.mark.parametrize(("seed", "engine"), [*((seed, "polars") for seed in range(100)), *ON_SPARK])
def test_a_chain_gives_the_rows_of_duckdb_in_order(seed, engine, tmp_path):
    chain = random_chain(seed)
    ours, theirs = computed(chain, tmp_path, engine), chain.expected()
    assert (ours.columns, ours.rows()) == (theirs.columns, theirs.rows()), chain.steps
    assert [type(value) for row in ours.rows() for value in row] == [type(v) for row in theirs.rows() for v in row]
