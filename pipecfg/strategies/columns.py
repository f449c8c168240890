"""Strategies that change a table's columns, or their types, and keep its rows."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import polars as pl

from pipecfg.column import (
    BOOLEAN,
    DATE,
    EMPTY,
    TEXT,
    TIMESTAMP,
    Reading,
    find_column,
    parse_type,
    reading_of,
    type_name,
)
from pipecfg.errors import ColumnTypeError, StepError, UsageError
from pipecfg.expressions import tree
from pipecfg.expressions.coercion import read_as, widened_type
from pipecfg.expressions.functions import call, explicit_cast
from pipecfg.expressions.literals import fold_cast, literal
from pipecfg.expressions.tree import Call, Expression, referenced_columns
from pipecfg.formats.options import ReadOptions
from pipecfg.plugins import strategy
from pipecfg.protocols import Sql, Validator
from pipecfg.spec.scalars import as_text
from pipecfg.strategies.arguments import (
    Formula,
    Names,
    TypeName,
    about,
    computed_once,
    find_columns,
    is_column,
    listed,
    resolve_keys,
)
from pipecfg.tables.combining import widen
from pipecfg.tables.plan import Distinct, Plan, Select
from pipecfg.tables.records import series_from_values
from pipecfg.tables.rules import Rule, enforce
from pipecfg.tables.table import LazyTable

# The digits that show no convention: all but the first of each run in a number, and the time of day.
_NUMBER_NOISE, _DATE_NOISE = r"\B[0-9]", "[0-9]+:[0-9:.,]+"


@strategy(lazy=True)
def select(input: LazyTable, columns: Names) -> LazyTable:
    """Keep these columns, in this order. A glob such as `q_*` stands for all that match it.

    - select: [id, amount]
    - select: "*d"
    """
    stays_open = input.open and any("*" in name for name in listed(columns, {}))

    def build(plan: Plan) -> Plan:
        kept = plan.kept(_matching_columns(columns, plan, is_open=input.open))
        return Select(plan, kept) if stays_open else _select_nonempty(plan, kept)

    return input.then(build).closed(unless=stays_open)


def _matching_columns(names: Names, plan: Plan, *, is_open: bool) -> list[str]:
    """Return the columns that the names and globs stand for. A column's own name is never a glob."""
    found = []
    for name in listed(names, plan.columns):
        is_glob = re.search(r"[*?\[]", name) and not is_column(name, plan.columns)
        # Brackets are as likely to be part of a name, as in `weight [kg]`.
        globs = [name.casefold(), name.casefold().replace("[", "[[]")] if is_glob else []
        matches = [column for glob in globs for column in plan.columns if fnmatchcase(column.casefold(), glob)]
        found += matches if matches or (is_open and "*" in name) else [find_column(name, plan.columns)]
    return list(dict.fromkeys(found))


@strategy(lazy=True)
def drop(input: LazyTable, columns: Names) -> LazyTable:
    """Remove these columns. It takes globs, as `select` does.

    - drop: country
    """

    def build(plan: Plan) -> Plan:
        dropped = set(_matching_columns(columns, plan, is_open=input.open))
        kept = plan.kept(name for name in plan.columns if name not in dropped)
        return Select(plan, kept) if input.open else _select_nonempty(plan, kept)

    return input.then(build)


def _select_nonempty(plan: Plan, outputs: dict[str, Expression]) -> Plan:
    if not outputs:
        raise UsageError("no column would be left")
    return Select(plan, outputs)


@strategy(lazy=True)
def rename(input: LazyTable, /, **names: str) -> LazyTable:
    """Give columns new names.

    - rename: {id: order_id}
    """

    def build(plan: Plan) -> Plan:
        new = resolve_keys(names, plan)
        return Select(
            plan, _require_unique_names([(new.get(name, name), expression) for name, expression in plan.kept().items()])
        )

    return input.then(build)


def _require_unique_names(columns: list[tuple[str, Expression]]) -> dict[str, Expression]:
    outputs: dict[str, Expression] = {}
    for name, expression in columns:
        if name in outputs:
            raise UsageError(f"there would be two columns named '{name}'; rename or drop the other first", name)
        outputs[name] = expression
    return outputs


@strategy(lazy=True)
def derive(input: LazyTable, /, **columns: Formula) -> LazyTable:
    """Add or replace columns, each from an SQL expression. One may use those above it.

    - derive:
        gross: round(amount * 1.19, 2)
        large: gross > 100
    """
    from pipecfg.sql.bind import bind

    def build(plan: Plan) -> Plan:
        known, batch = dict(plan.columns), dict[str, Expression]()
        _require_one_spelling(columns, plan)
        for name, formula in columns.items():
            with about(name, formula):
                expression = bind(formula, known)
            used = referenced_columns(expression)
            if not batch.keys().isdisjoint(used):
                plan, batch = Select(plan, plan.kept() | batch), {}
            if name not in known:  # `amount: amount * 2` replaces Amount
                name = next((column_name for column_name in used if column_name.casefold() == name.casefold()), name)
            batch[name], known[name] = expression, expression.type
        return Select(plan, plan.kept() | batch)

    return computed_once(input.then(build))


def _require_one_spelling(formulas: Mapping[str, Sql], plan: Plan) -> None:
    """Refuse `amount: Amount * 2`, which may mean to replace the column or to add one."""
    from pipecfg.sql.parse import column_names

    spellings = Counter(map(str.casefold, plan.columns))
    doubtful = {
        name.casefold(): name for name in formulas if name not in plan.columns and spellings[name.casefold()] == 1
    }
    for key, formula in formulas.items() if doubtful else ():
        for used in column_names(formula):
            if (name := doubtful.get(used.casefold(), used)) != used:
                with about(key, formula):
                    raise UsageError(
                        f"'{name}' and '{used}' spell one column in two ways; "
                        "spell it alike to replace it, or give the new column another name",
                        used,
                    )


@strategy(lazy=True)
def fill(input: LazyTable, /, every_column: Any = None, **values: Any) -> LazyTable:
    """Put a value in the place of each null. A value alone goes into every column that it fits as it is.

    - fill: {amount: 0, country: unknown}
    - fill: 0
    """
    return input.then(lambda plan: Select(plan, plan.kept() | filled(plan, every_column) | filled(plan, values)))


def filled(plan: Plan, values: object) -> dict[str, Expression]:
    """Return the columns that a `fill` changes. `values` is a mapping by column, or one value for all that it fits."""
    if isinstance(values, Mapping):
        found = resolve_keys({as_text(name): value for name, value in values.items()}, plan)
    else:
        found = {name: values for name, dtype in plan.columns.items() if values is not None and _fits(values, dtype)}
    return {name: _fill_nulls(plan, name, value) for name, value in found.items()}


def _fits(value: object, dtype: pl.DataType) -> bool:
    if isinstance(value, list):
        raise UsageError("'fill' takes one value for all columns, or a mapping such as {amount: 0}")
    own = literal(value).type
    if own.is_numeric() and dtype.is_numeric():
        return fold_cast(literal(as_text(value)), widened_type(dtype)) is not None
    if isinstance(dtype, pl.Enum):
        return value in dtype.categories.to_list()
    return dtype in (own, EMPTY) or (own.is_temporal() and isinstance(dtype, pl.Datetime))


def _fill_nulls(plan: Plan, name: str, value: object) -> Expression:
    column = plan.column(name)
    if value is None:
        return column
    if isinstance(value, list):
        items = series_from_values(name, [literal(item).value for item in value])
        fill_value = tree.Literal(pl.List(items.dtype), tuple(items))
    else:
        fill_value = literal(value if column.type == EMPTY else as_text(value))
    if column.type == EMPTY:
        return fill_value
    exact = fill_value if fill_value.type == column.type else fold_cast(fill_value, widened_type(column.type))
    if exact and (column.type != DATE or fold_cast(exact, TIMESTAMP) == fold_cast(fill_value, TIMESTAMP)):
        return call("coalesce", column, exact)
    if column.type.is_numeric() and isinstance(value, float):
        return call("coalesce", widen(column, pl.Float64()), literal(value))
    message = f"'{name}' is {type_name(column.type)}, so it cannot be filled with '{as_text(value)}'"
    raise ColumnTypeError(f"{message}; cast it first", name)


@strategy(lazy=True)
def unnest(input: LazyTable, column: Names) -> LazyTable:
    """Turn a column of records into a column for each field, named `column.field`.

    - use: {value: [{id: 1, address: {city: Rome, zip: "00100"}}]}
    - unnest: address
    """

    def build(plan: Plan) -> Plan:
        outputs: list[tuple[str, Expression]] = []
        records = find_columns(column, plan.columns)
        for name, expression in plan.kept().items():
            if name not in records or expression.type in (EMPTY, pl.Struct({})):
                outputs.append((name, expression))
            elif isinstance(expression.type, pl.Struct):
                outputs += [
                    (f"{name}.{field}", Call(dtype, "field", (expression, literal(field))))
                    for field, dtype in pl.Schema(expression.type.to_schema()).items()
                ]
            else:
                first = "; explode it first" if isinstance(expression.type, pl.List) else ""
                raise ColumnTypeError(
                    f"unnest needs records, but '{name}' is {type_name(expression.type)}{first}", name
                )
        return Select(plan, _require_unique_names(outputs))

    table = input.then(build)
    # A column without values may stand for any record, so its fields are anyone's guess.
    table.open |= any(table.columns.get(name) == EMPTY for name in find_columns(column, table.parents[0].columns))
    return table


class Target(TypedDict):
    type: TypeName
    decimal: NotRequired[Literal[".", ","]]
    dates: NotRequired[Annotated[str, Validator(lambda dates: ReadOptions(dates=dates).check())]]


@strategy(lazy=True, rejects=True)
def cast(input: LazyTable, /, **types: TypeName | Target) -> LazyTable:
    """Change columns' types. It fails where a value would change, such as 2.6 or 'x' to integer.

    Text may be spelled in any way that `read` knows, such as `$1,200.50`, `1.200,50 €`, `12%` or `25 Mar 2024`, and
    blank text or `NA` is null. The whole column shows which decimal mark it has, and whether the day or the month is
    first. Where it does not, as with only `1,200` or `03/04/2024`, give `decimal` or `dates` beside the `type`, as in
    `read`. With only values like `1.200`, the point is the decimal mark.

    - cast: {id: text, amount: "decimal(10,2)"}

    - use: {value: [{price: "1.200 €", day: 03/04/2024}]}
    - cast: {price: {type: float, decimal: ","}, day: {type: date, dates: day-first}}
    """
    targets = {name: target if isinstance(target, dict) else Target(type=target) for name, target in types.items()}
    table = _ToCast(input, targets)

    def rules(plan: Plan) -> tuple[Plan, list[Rule]]:
        return plan, [
            Rule(_is_lost(plan.column(name), new), f"'{name}' cannot become {type_name(new.type)} unchanged", [name])
            for name, new in table.casts(plan).items()
            if new.type not in (TEXT, plan.columns[name])
        ]

    return enforce(table, rules, may_reject=True).then(lambda plan: Select(plan, plan.kept() | table.casts(plan)))


class _ToCast(LazyTable):
    """The input of a cast. Its text is taken to need no convention, and the query fails at a cell that does.

    Only then are the columns surveyed, so plain numbers and dates take one pass.
    """

    def __init__(self, input: LazyTable, targets: dict[str, Target]) -> None:
        super().__init__(lambda plan: plan, input)
        self._targets = targets
        self._guessed: dict[str, Target] = {}
        self._readings: dict[str, Reading] = {}

    def casts(self, plan: Plan) -> dict[str, Expression]:
        self._guessed = {}
        return {name: self._cast(plan, name, target) for name, target in resolve_keys(self._targets, plan).items()}

    def _cast(self, plan: Plan, name: str, target: Target) -> Expression:
        column, dtype = plan.column(name), parse_type(target["type"])
        if widened_type(column.type) != TEXT or not (dtype.is_numeric() or dtype.is_temporal()):
            return explicit_cast(column, dtype, "exact_cast")
        text = column if column.type == TEXT else explicit_cast(column, TEXT)
        told = target.get("decimal") if dtype.is_numeric() else target.get("dates")
        reading = self._readings.get(name) or (None if told else reading_of(column.type))
        if reading and reading.dtype.is_numeric() == dtype.is_numeric():
            return read_as(text, dtype, reading, "try_read_text")
        self._guessed[name] = target
        return read_as(text, dtype, Reading(dtype, told or ""))

    def correct_guess(self) -> bool:
        with suppress(StepError):  # an earlier step fails, which the failed query reports
            found = {name: self._survey(name, target) for name, target in self._guessed.items()}
            self._readings |= found
            self._guessed = {}
            return bool(found)
        return False

    def _survey(self, name: str, target: Target) -> Reading:
        """Find the column's convention from one cell of each shape, of which even a large table has few."""
        from pipecfg.formats.inference.by_value import declared_reading

        dtype = parse_type(target["type"])
        noise = _NUMBER_NOISE if dtype.is_numeric() else _DATE_NOISE

        def shapes(plan: Plan) -> Plan:
            cell = explicit_cast(plan.column(name), TEXT)
            shape = call("regexp_replace", cell, *(tree.Literal(TEXT, text) for text in (noise, "0", "g")))
            return Distinct(Select(plan, {"cell": cell, "shape": shape}), ["shape"])

        cells = self.parents[0].then(shapes).collect()["cell"]
        return declared_reading(
            name, cells, dtype, ReadOptions(decimal=target.get("decimal"), dates=target.get("dates"))
        )


def _is_lost(before: Expression, after: Expression) -> Expression:
    lost = Call(before.type, "case", (Call(BOOLEAN, "is_null", (after,)), before, tree.Literal(before.type, None)))
    if widened_type(before.type) == TEXT:
        return Call(BOOLEAN, "spells_value", (explicit_cast(lost, TEXT),))
    return call("not", Call(BOOLEAN, "is_null", (lost,)))
