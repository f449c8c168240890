"""The strategy that changes columns' types."""

from contextlib import suppress
from typing import Annotated, Literal, NotRequired, TypedDict

from pipecfg.errors import StepError
from pipecfg.io.read_options import ReadOptions
from pipecfg.plugins import strategy
from pipecfg.protocols import Validator
from pipecfg.strategies.arguments import TypeName, resolve_keys
from pipecfg.tables.columns import BOOLEAN, TEXT, parse_type, type_name
from pipecfg.tables.expr import tree
from pipecfg.tables.expr.by_value import read_as
from pipecfg.tables.expr.coercion import widened_type
from pipecfg.tables.expr.functions import call, explicit_cast
from pipecfg.tables.expr.tree import Call, Expression
from pipecfg.tables.plan import Distinct, Plan, Select
from pipecfg.tables.rules import Rule, enforce
from pipecfg.tables.table import LazyTable
from pipecfg.tables.written import Reading, reading_of

# The digits that show no convention: all but the first of each run in a number, and the time of day.
_NUMBER_NOISE, _DATE_NOISE = r"\B[0-9]", "[0-9]+:[0-9:.,]+"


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
    targets = {name: each if isinstance(each, dict) else Target(type=each) for name, each in types.items()}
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
        from pipecfg.io.inference.by_value import declared_reading

        dtype = parse_type(target["type"])
        noise = _NUMBER_NOISE if dtype.is_numeric() else _DATE_NOISE

        def shapes(plan: Plan) -> Plan:
            cell = explicit_cast(plan.column(name), TEXT)
            shape = call("regexp_replace", cell, *(tree.Literal(TEXT, each) for each in (noise, "0", "g")))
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
