"""Runs a per-record loop on the workers. Its results stay there, and get the types that one process would infer."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import polars as pl
from pyspark import cloudpickle

from pipecfg.engines import Records, Work
from pipecfg.engines.spark.cancellation import run_cancellable
from pipecfg.engines.spark.checkpoints import CheckpointSource, checkpoint, checkpoint_table
from pipecfg.engines.spark.frames import SparkFrame, internal_name, map_partitions
from pipecfg.engines.spark.partition_results import collect_results, map_to_binary
from pipecfg.errors import DataError
from pipecfg.io.record_buffer import Examples, RecordBuffer
from pipecfg.io.spool import batch_rows
from pipecfg.protocols import Table
from pipecfg.tables.columns import EMPTY, INTEGER, Columns
from pipecfg.tables.table import LazyTable, to_table


def map_records(table: Table, work: Work, at_least: int) -> tuple[list[Any], Records, Records]:
    frame = checkpoint_table(to_table(table))
    size, order = max(at_least, batch_rows(len(frame.columns))), list(map(internal_name, frame.order))
    mapped = checkpoint(map_to_binary(frame, partial(_run_partition, work, order, size), "note", "good", "bad"))
    summaries = [pickle.loads(row[0]) for row in run_cancellable(mapped.data.select(mapped.names["note"]).collect)]
    good, bad = (
        _DistributedRecords(mapped.select_columns([kind]), [note[kind] for note in summaries])
        for kind in ("good", "bad")
    )
    return [note["report"] for note in summaries], good, bad


def picklable_or(value: Any, otherwise: Any) -> Any:
    try:
        pickle.loads(_dumps(value))
    except Exception:
        return otherwise
    return value


def _dumps(value: object) -> bytes:
    return cloudpickle.dumps(value)  # type: ignore[no-untyped-call, no-any-return]


def pickle_by_value(value: object, modules: Sequence[ModuleType]) -> bytes:
    registered = cloudpickle.list_registry_pickle_by_value()  # type: ignore[no-untyped-call]
    # `spark-submit` imports these from Spark's own folder, where they look like the user's.
    modules = [item for item in modules if item.__name__.partition(".")[0] not in ("pyspark", "py4j")]
    with ExitStack() as by_value:
        for module in {item for item in modules if item.__name__ not in registered}:
            cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
            by_value.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return _dumps(value)
        except Exception as error:
            hint = "make such an object inside the function, not in its module or its arguments"
            raise DataError(f"it cannot be sent to Spark's workers ({error}); {hint}") from None


def _run_partition(
    work: Work, order: list[str], size: int, batches: Iterator[pl.DataFrame]
) -> Iterator[tuple[bytes, ...]]:
    gathered: dict[str, list[RecordBuffer]] = {"good": [], "bad": []}

    def gather(kind: str, records: list[dict[Any, Any]]) -> None:
        if records:
            (batch := RecordBuffer()).add(records)
            gathered[kind].append(batch)

    slices = (rows for batch in batches for rows in batch.drop(order).iter_slices(size))
    for report in work(slices, partial(gather, "good"), partial(gather, "bad")):
        note = {kind: [(batch.rows, batch.examples) for batch in buffers] for kind, buffers in gathered.items()}
        yield _dumps({"report": report, **note}), *map(pickle.dumps, gathered.values())
        gathered = {"good": [], "bad": []}


def _unpickle_batches(examples: Examples, batches: Iterator[pl.DataFrame]) -> Iterator[RecordBuffer]:
    for batch in (item for rows in batches for cell in rows.to_series() for item in pickle.loads(cell)):
        batch.adopt_examples(examples)
        yield batch


class _DistributedRecords:
    def __init__(self, frame: SparkFrame, summaries: list[list[tuple[int, Examples]]]) -> None:
        self._frame, self.rows = frame, sum(rows for note in summaries for rows, _ in note)
        self._examples: Examples = {}
        self._merge_examples([examples for note in summaries for _, examples in note])

    def table(self, usual: Columns) -> LazyTable:
        if not self._examples:
            empty = RecordBuffer()
            empty.rows = self.rows
            return empty.table(usual)
        types, examples, order = self._types(dict(usual)), self._examples, list(map(internal_name, self._frame.order))

        def rows(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
            for batch in _unpickle_batches(examples, batches):
                batch.convert(types)
                yield batch.scan().with_columns(pl.lit(0, INTEGER).alias(name) for name in order).collect()

        mapped = map_partitions(self._frame, rows, types)
        return CheckpointSource(checkpoint(mapped.with_order_of(mapped.data))).table(self.rows)

    def _merge_examples(self, found: list[Examples]) -> None:
        for name, examples in (item for by_column in found for item in by_column.items()):
            merged = self._examples.setdefault(name, {})
            # NaN says nothing of a type.
            merged |= {
                kind: value for kind, value in examples.items() if (known := merged.get(kind)) is None or known != known
            }

    def _types(self, usual: Columns) -> Columns:
        """Infer the types from the examples. If a column has several types, or decimals, inspect every batch."""
        (whole := RecordBuffer()).adopt_examples(examples := self._examples)
        kinds = [value.keys() - {EMPTY} for value in examples.values()]
        if all(len(column_types) < 2 and not any(kind.is_decimal() for kind in column_types) for column_types in kinds):
            return whole.types(usual)
        batch_types = collect_results(
            self._frame,
            lambda batches: ((batch.types(usual), batch.examples) for batch in _unpickle_batches(examples, batches)),
        )
        before = sum(map(len, examples.values()))
        self._merge_examples([found for _, found in batch_types])
        if sum(map(len, examples.values())) > before:
            return self._types(usual)
        first = batch_types[0][0]
        return {
            name: first[name] if all(types[name] == first[name] for types, _ in batch_types) else dtype
            for name, dtype in whole.types({}).items()
        }
