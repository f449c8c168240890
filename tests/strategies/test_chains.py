import polars as pl
import pytest

from pipecfg import PipelineContext
from tests.strategies.chains import random_chain


def computed(chain, folder):
    for name, table in chain.tables.items():
        table.write_parquet(folder / f"{name}.parquet", row_group_size=5)
    reads = {name: [{"read": str(folder / f"{name}.parquet")}] for name in chain.tables}
    result = [*reads.pop("input"), *chain.steps, {"write": str(folder / "out.parquet")}]
    with PipelineContext({"pipeline": [*({name: steps} for name, steps in reads.items()), {"result": result}]}) as pc:
        pc.execute()
    return pl.read_parquet(folder / "out.parquet")


@pytest.mark.parametrize("seed", range(100))
def test_a_chain_gives_the_rows_of_duckdb_in_order(seed, tmp_path):
    chain = random_chain(seed)
    ours, theirs = computed(chain, tmp_path), chain.expected()
    assert (ours.columns, ours.rows()) == (theirs.columns, theirs.rows()), chain.steps
    assert [type(value) for row in ours.rows() for value in row] == [type(v) for row in theirs.rows() for v in row]
