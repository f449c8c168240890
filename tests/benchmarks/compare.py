"""Fail unless two contestants gave one answer: `python compare.py FOLDER FOLDER same|any-order`.

The answer is the Parquet, CSV and Excel files in out/, or else the JSON that was printed.
"""

import json
import sys
from pathlib import Path

import polars as pl
from polars.testing import assert_frame_equal

READERS = {".parquet": pl.read_parquet, ".csv": pl.read_csv, ".xlsx": pl.read_excel}


def answer(folder):
    if written := {path.name: READERS[path.suffix](path) for path in (folder / "out").iterdir()}:
        return written
    printed = json.loads((folder / "stdout").read_text())
    return {"stdout": pl.DataFrame(printed if isinstance(printed, list) else [printed])}


def comparable(table):
    """Peers keep integers in 32 bits, pandas holds dates as timestamps, and decimals differ in their precision."""
    table = table.with_columns(pl.selectors.decimal().cast(pl.Float64))
    return table.cast({pl.UInt32: pl.Int64, pl.Int32: pl.Int64}).with_columns(
        pl.col(pl.Date, pl.Datetime).cast(pl.Datetime("us"))
    )


def main(first, second, order):
    ours, theirs = answer(Path(first)), answer(Path(second))
    assert ours.keys() == theirs.keys(), f"{list(ours)} against {list(theirs)}"
    for name in ours:
        assert ours[name].height, f"{name} has no rows"
        # The last digits of a float depend on the order of a sum.
        assert_frame_equal(
            comparable(ours[name]), comparable(theirs[name]), check_row_order=order == "same", rel_tol=1e-9
        )


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except AssertionError as difference:
        sys.exit(str(difference))
