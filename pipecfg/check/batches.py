"""Refuses the steps that are only right for all rows, where they would get only the new rows of an incremental step.

It follows a batch from step to step, and reads formulas and queries as text, so it needs to know no column.
"""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipecfg.bind.pipeline import BoundStep, CompiledPipeline
from pipecfg.errors import Fault, UsageError
from pipecfg.protocols import Sql
from pipecfg.spec.templates import ContextReference, placeholders
from pipecfg.storage.locations import Location

if TYPE_CHECKING:
    from sqlglot import exp

_TOTALS = {"sum", "count", "count_if", "countif", "count_star", "avg", "mean", "fsum", "favg", "approx_distinct"}
_ADVICE = "Load the rows first, and then read the target and work on that"
_NEVER_STALE = (
    "after `incremental`, `fresh` would be skipped just when no new rows come. "
    "Give it a job of its own that reads the target"
)


@dataclass(frozen=True)
class _Rows:
    """What is known of a step's output. Names are in lower case."""

    batches: frozenset[BoundStep] = frozenset()  # the incremental steps whose new rows it is made of
    sources: frozenset[str] = frozenset()  # the columns that name each row's file
    has_total: bool = False  # a sum, count or mean of a batch
    mixes_files: bool = False  # one of those is not grouped by a column of `sources`


class _Refusal(UsageError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. {_ADVICE}")


def batch_faults(pipeline: CompiledPipeline, input: _Rows | None = None) -> Iterator[Fault]:
    """Yield a fault for each step that would give a wrong answer for a batch."""
    stored: dict[str, _Rows] = {}
    for job in pipeline.all_jobs:
        named = {name for step in job.steps for name in step.results}
        before = job.results_from - named if pipeline.follows_flow else {job.input_from or ""}
        rows = _merged([*(stored[name] for name in before if name in stored), input or _Rows()])
        may_be_idle = bool(_merged([rows, *(stored[name] for name in named if name in stored)]).batches)
        for step in job.steps:
            may_be_idle |= step.is_incremental
            if step.binding and step.may_run:
                taken = rows
                if may_be_idle and step.strategy.name == "check" and step.spec.arguments.get("fresh"):
                    yield pipeline.config.fault(step.spec, UsageError(_NEVER_STALE, "fresh"))
                try:
                    rows = _output(step, rows, stored)
                except _Refusal as refusal:
                    yield pipeline.config.fault(step.spec, refusal)
                yield from (
                    fault for nested in step.nested[:1] if taken.batches for fault in batch_faults(nested, taken)
                )
            stored |= dict.fromkeys(_stored_names(step), rows)
        stored |= dict.fromkeys([job.name, *_stored_names(job)], rows)


def _stored_names(step: BoundStep) -> list[str]:
    return [name for name in map(step.options.get, ("store", "rejects")) if isinstance(name, str)]


def _output(step: BoundStep, previous: _Rows, stored: Mapping[str, _Rows]) -> _Rows:
    assert step.binding
    strategy, arguments = step.strategy, step.arguments
    if step.is_incremental:
        setting = step.options["incremental"]
        by_file = setting == "files" or (isinstance(setting, dict) and "column" not in setting)
        return _Rows(frozenset([step]), _names(arguments.get("source") if by_file else None))

    def named(value: object) -> list[_Rows]:
        paths = (found.path for found in placeholders(value) if isinstance(found, ContextReference))
        return [stored[path] for path in paths if path in stored]

    given = step.binding.input
    rows = _merged(named(given)) if given is not None else previous if strategy.input else _Rows()
    others = _merged(named(dict(step.binding.arguments)))
    verb = strategy.name if strategy.traits.declared else ""
    if verb == "write":
        _check_write(arguments, rows)
        if arguments.get("split_by") and not arguments.get("mode") and (rows.batches or others.batches):
            raise _Refusal(
                "after `incremental`, `split_by` would replace each file with only the new rows; "
                "`mode: replace` says that this is meant"
            )
    if strategy.traits.passes_on:
        return rows
    if strategy.reads and not strategy.runs_config:
        return _Rows()
    if verb == "sql":
        return _of_sql(arguments.get("query"), {name.casefold(): own for name, own in stored.items()} | {"input": rows})
    if verb == "compare" and (rows.batches or others.batches):
        raise _Refusal("after `incremental`, `compare` would take each row of another batch for one that is missing")
    if verb in ("join", "filter"):
        _refuse_joining([rows, others])
        if verb == "filter" or arguments.get("how") in ("semi", "anti"):
            return rows
    rows = _merged([rows, others])
    return _of_batch_step(verb, arguments, rows) if rows.batches else rows


def _of_batch_step(verb: str, arguments: Mapping[str, Any], rows: _Rows) -> _Rows:
    if verb == "limit":
        raise _Refusal("after `incremental`, `limit` would keep the first rows of each batch, and lose the others")
    if verb == "match":
        raise _Refusal("after `incremental`, `match` would not know which rows earlier batches have paired")
    if verb == "rename":
        return replace(
            rows, sources=_names([new for old, new in arguments.items() if _names(old) & rows.sources]) or rows.sources
        )
    if verb == "pivot" and _names(arguments.get("aggregate")) & _TOTALS:
        return _with_total(rows, _names(arguments["index"]) if "index" in arguments else rows.sources)
    if verb in ("aggregate", "derive"):
        for name, formula in arguments.items():
            if node := _parsed(formula):
                rows = _with_totals_in(node, rows, _names(arguments.get("by")) if verb == "aggregate" else frozenset())
                rows = replace(
                    rows, sources=rows.sources | (_names(name) if _columns([node]) & rows.sources else set())
                )
    return rows


def _check_write(arguments: Mapping[str, Any], rows: _Rows) -> None:
    from pipecfg.write.change import effect_of

    effect = effect_of(arguments)
    if effect.by_key and rows.has_total and (rows.mixes_files or not _names(arguments.get("key")) & rows.sources):
        raise _Refusal(
            "after `incremental`, a sum, count or mean is only that of one batch, and would replace the earlier one, "
            "unless it is grouped and keyed by the `source` of `incremental: files`"
        )
    is_by_file = _names(arguments.get("partition_by")) & rows.sources
    if effect.by_partition and not is_by_file and not all(map(_is_one_file, rows.batches)):
        raise _Refusal(
            "after `incremental`, `replace_partitions` would replace the rows of earlier batches, unless "
            "`partition_by` has the `source` of `incremental: files`"
        )


def _is_one_file(step: BoundStep) -> bool:
    """Return whether each batch of a step is the whole of one file."""
    path = step.arguments.get("path")
    if step.options["incremental"] != "files" or not isinstance(path, Location) or glob.escape(path.text) != path.text:
        return False
    return bool(os.path.splitext(path.text)[1]) and not (path.is_local and path.path.is_dir())


def _refuse_joining(sides: Iterable[_Rows]) -> None:
    if len({side.batches for side in sides if side.batches}) > 1:
        raise _Refusal("this joins the batches of two `incremental` steps, so rows of different runs would never meet")


def _of_sql(query: object, tables: Mapping[str, _Rows]) -> _Rows:
    node = _parsed(query) if any(rows.batches for rows in tables.values()) else None
    return _of_query(node, tables) if node else tables["input"]


def _of_query(query: "exp.Expr", tables: Mapping[str, _Rows]) -> _Rows:
    from sqlglot import exp

    for cte in getattr(query, "ctes", ()):
        tables = {**tables, cte.alias.casefold(): _of_query(cte.this, tables)}
    parts, tests = list[_Rows](), list[_Rows]()  # the tables that give it rows, and those that only choose them
    for node in query.walk(prune=lambda node: node is not query and isinstance(node, exp.Query | exp.With)):
        if node is not query and isinstance(node, exp.Query | exp.Table):
            rows = _of_query(node, tables) if isinstance(node, exp.Query) else tables.get(node.name.casefold(), _Rows())
            clause = node.find_ancestor(exp.Where, exp.Join, exp.Query)
            is_test = isinstance(clause, exp.Where) or (
                isinstance(clause, exp.Join) and clause.kind in ("SEMI", "ANTI")
            )
            (tests if is_test else parts).append(rows)
    if not isinstance(query, exp.Union):
        _refuse_joining([*parts, *tests])
    rows = _merged(parts)
    if rows.batches and (query.args.get("limit") or query.args.get("offset")):
        raise _Refusal("after `incremental`, LIMIT would keep the first rows of each batch, and lose the others")
    if rows.batches and isinstance(query, exp.Select):
        copies = (output.alias for output in query.expressions if _columns([output.unalias()]) & rows.sources)
        rows = replace(rows, sources=rows.sources | _names(list(copies)))
        rows = _with_totals_in(query, rows, _group_keys(query))
    return rows


def _group_keys(select: "exp.Select") -> frozenset[str]:
    if not (group := select.args.get("group")):
        return frozenset()
    outputs = [output.unalias() for output in select.expressions]
    places = (int(key.name) for key in group.expressions if key.is_int)
    by_place = [output for place in places for output in outputs[place - 1 : place]]
    return _columns(outputs if group.args.get("all") else [*group.expressions, *by_place])


def _with_totals_in(root: "exp.Expr", rows: _Rows, keys: frozenset[str]) -> _Rows:
    """Note the totals of a formula or a SELECT that is grouped by these keys. A window has keys of its own."""
    from sqlglot import exp

    for node in root.walk(prune=lambda node: node is not root and isinstance(node, exp.Query | exp.With)):
        if (
            isinstance(node, exp.Func)
            and _names(node.name if isinstance(node, exp.Anonymous) else node.sql_name()) & _TOTALS
        ):
            window = node.find_ancestor(exp.Window, exp.Query)
            rows = _with_total(
                rows, _columns(window.args.get("partition_by") or ()) if isinstance(window, exp.Window) else keys
            )
    return rows


def _with_total(rows: _Rows, keys: frozenset[str]) -> _Rows:
    return replace(rows, has_total=True, mixes_files=rows.mixes_files or not keys & rows.sources)


def _merged(parts: Iterable[_Rows]) -> _Rows:
    rows = _Rows()
    for part in parts:
        rows = _Rows(*(ours | theirs for ours, theirs in zip(vars(rows).values(), vars(part).values(), strict=True)))
    return rows


def _parsed(sql: object) -> "exp.Expr | None":
    if isinstance(sql, Sql):
        from pipecfg.sql.parse import parse_sql

        with suppress(UsageError):  # its step reports it, or only DuckDB knows the syntax
            return parse_sql(sql)
    return None


def _columns(nodes: Iterable["exp.Expr"]) -> frozenset[str]:
    """Return the names of those nodes that are plain columns."""
    return _names([node.name for node in nodes if node.key == "column"])


def _names(value: object) -> frozenset[str]:
    """Return the columns that an argument names, in a text with commas, a list or the keys of a mapping."""
    if isinstance(value, list | dict):
        return frozenset(name for item in value for name in _names(item))
    return frozenset(name.strip().casefold() for name in value.split(",")) if isinstance(value, str) else frozenset()
