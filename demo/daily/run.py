"""Plays three days of the nightly load: the shop's database changes, and files of refunds arrive in the inbox."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from pipecfg import PipelineContext

HERE = Path(__file__).absolute().parent
OUT = HERE / "out"

shutil.rmtree(OUT, ignore_errors=True)
(OUT / "inbox").mkdir(parents=True)

for day in sorted(HERE.glob("days/*.sql")):
    with closing(sqlite3.connect(OUT / "shop.db")) as shop:
        shop.executescript(day.read_text())
    for refunds in HERE.glob(f"days/{day.stem}.csv"):
        shutil.copy(refunds, OUT / "inbox")
    with PipelineContext(HERE / "pipeline.yaml") as pc:
        results = pc.execute()
    print(day.stem)
    for row in results["raw"].itertuples():
        print(f"  {row.table}: {row.added} added, {row.changed} changed, {row.deleted} deleted")
    print("  revenue:", ", ".join(f"{row.city} {row.revenue}" for row in results["revenue"].itertuples()))
