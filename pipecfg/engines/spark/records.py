"""A loop over records, run on the workers. What it gathers stays there, and is typed as if gathered in one place."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import polars as pl
from pyspark import cloudpickle

from pipecfg.engines.spark.frames import Frame, hidden, map_partitions
from pipecfg.engines.spark.jobs import watched
from pipecfg.engines.spark.kept import KeptRows, frame_of, keep
from pipecfg.engines.spark.reports import packed, reports
from pipecfg.engines.workers import Gathered, Work
from pipecfg.errors import DataError
from pipecfg.io.record_buffer import Examples, Gathering
from pipecfg.io.spool import batch_rows
from pipecfg.protocols import Table
from pipecfg.tables.columns import EMPTY, INTEGER, Columns
from pipecfg.tables.table import LazyTable, to_table


def apply(table: Table, work: Work, at_least: int) -> tuple[list[Any], Gathered, Gathered]:
    frame = frame_of(to_table(table))
    size, order = max(at_least, batch_rows(len(frame.columns))), list(map(hidden, frame.order))
    made = keep(packed(frame, partial(_run, work, order, size), "note", "good", "bad"))
    notes = [pickle.loads(row[0]) for row in watched(made.data.select(made.names["note"]).collect)]
    good, bad = (_Gathered(made.only([kind]), [note[kind] for note in notes]) for kind in ("good", "bad"))
    return [note["report"] for note in notes], good, bad


def portable(value: Any, otherwise: Any) -> Any:
    try:
        pickle.loads(_dumps(value))
    except Exception:
        return otherwise
    return value


def _dumps(value: object) -> bytes:
    return cloudpickle.dumps(value)  # type: ignore[no-untyped-call, no-any-return]


def pickled(value: object, modules: Sequence[ModuleType]) -> bytes:
    registered = cloudpickle.list_registry_pickle_by_value()  # type: ignore[no-untyped-call]
    with ExitStack() as by_value:
        for module in {each for each in modules if each.__name__ not in registered}:
            cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
            by_value.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return _dumps(value)
        except Exception as error:
            cure = "make such an object inside the function, not in its module or its arguments"
            raise DataError(f"it cannot be sent to Spark's workers ({error}); {cure}") from None


def _run(work: Work, order: list[str], size: int, batches: Iterator[pl.DataFrame]) -> Iterator[tuple[bytes, ...]]:
    gathered: dict[str, list[Gathering]] = {"good": [], "bad": []}

    def gather(kind: str, records: list[dict[Any, Any]]) -> None:
        if records:
            (batch := Gathering()).add(records)
            gathered[kind].append(batch)

    slices = (rows for batch in batches for rows in batch.drop(order).iter_slices(size))
    for report in work(slices, partial(gather, "good"), partial(gather, "bad")):
        note = {kind: [(batch.rows, batch.examples) for batch in each] for kind, each in gathered.items()}
        yield _dumps({"report": report, **note}), *map(pickle.dumps, gathered.values())
        gathered = {"good": [], "bad": []}


def _unpacked(examples: Examples, batches: Iterator[pl.DataFrame]) -> Iterator[Gathering]:
    for batch in (each for rows in batches for cell in rows.to_series() for each in pickle.loads(cell)):
        batch.allow_for(examples)
        yield batch


class _Gathered:
    def __init__(self, frame: Frame, notes: list[list[tuple[int, Examples]]]) -> None:
        self._frame, self.rows = frame, sum(rows for note in notes for rows, _ in note)
        self._examples: Examples = {}
        self._learn([examples for note in notes for _, examples in note])

    def table(self, usual: Columns) -> LazyTable:
        if not self._examples:
            nothing = Gathering()
            nothing.rows = self.rows
            return nothing.table(usual)
        types, examples, order = self._types(dict(usual)), self._examples, list(map(hidden, self._frame.order))

        def rows(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
            for batch in _unpacked(examples, batches):
                batch.convert(types)
                yield batch.scan().with_columns(pl.lit(0, INTEGER).alias(name) for name in order).collect()

        made = map_partitions(self._frame, rows, types)
        return KeptRows(keep(made.numbered(made.data))).table(self.rows)

    def _learn(self, found: list[Examples]) -> None:
        for name, examples in (item for each in found for item in each.items()):
            ours = self._examples.setdefault(name, {})
            # NaN says nothing of a type.
            ours |= {
                kind: value for kind, value in examples.items() if (known := ours.get(kind)) is None or known != known
            }

    def _types(self, usual: Columns) -> Columns:
        """The examples tell the types, unless a column has several, or decimals: then every batch is asked."""
        (whole := Gathering()).allow_for(examples := self._examples)
        kinds = [each.keys() - {EMPTY} for each in examples.values()]
        if all(len(each) < 2 and not any(kind.is_decimal() for kind in each) for each in kinds):
            return whole.types(usual)
        answers = reports(
            self._frame, lambda batches: ((each.types(usual), each.examples) for each in _unpacked(examples, batches))
        )
        before = sum(map(len, examples.values()))
        self._learn([found for _, found in answers])
        if sum(map(len, examples.values())) > before:
            return self._types(usual)
        first = answers[0][0]
        return {
            name: first[name] if all(types[name] == first[name] for types, _ in answers) else dtype
            for name, dtype in whole.types({}).items()
        }
