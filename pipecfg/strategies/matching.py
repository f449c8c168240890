"""The strategy that reconciles two tables, by pairing their rows one to one."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from pipecfg.column import EMPTY, TEXT, Columns, common_type, find_column, mixed_type, type_name, unknown_column
from pipecfg.errors import ColumnTypeError, UnknownColumn, UsageError
from pipecfg.expressions.coercion import by_value, cast, unify, widened_type
from pipecfg.expressions.functions import call, row_number_over
from pipecfg.expressions.intervals import parse_distance
from pipecfg.expressions.literals import literal
from pipecfg.expressions.tree import Call, Expression
from pipecfg.plugins import strategy
from pipecfg.protocols import StrategyContext
from pipecfg.strategies.arguments import Keys, about, find_pairs
from pipecfg.tables.actions import Hold, flush_with
from pipecfg.tables.combining import Pair, joined, shared_type, widen
from pipecfg.tables.plan import Join, Plan, Select, spare_name
from pipecfg.tables.table import LazyTable, to_table

if TYPE_CHECKING:
    from pipecfg.tables.pairing import Likeness, Tolerance

STATUS = "match"


class _Criteria(NamedTuple):
    """What a pair must have in common. Each compared column has a working name, such as `within 0`."""

    on: list[Pair]
    values: dict[str, Sequence[Expression]]  # of the left and the right table, in one type
    within: "list[Tolerance]"
    similar: "list[Likeness]"
    outputs: dict[str, str]  # the names of the columns that say how far apart a pair is


@strategy(lazy=True)
def match(
    context: StrategyContext,
    input: LazyTable,
    table: LazyTable,
    on: Keys | None = None,
    within: dict[str, str] | None = None,
    similar: dict[str, float] | None = None,
) -> LazyTable:
    """Pair each row with at most one row of another table, and give every row of both once.

    A pair is equal in the columns `on`, no further apart than `within` says, and at least as `similar` in its texts,
    from 0 to 1. There are as many pairs as there can be, and of those the closest; of rows that fit equally well, the
    earlier is taken. A null matches nothing.

    The column `match` says `both`, `left` or `right`. `NAME_difference` is the left value less the right one, and
    `NAME_similarity` tells how alike the texts are. Other names are as in `join`. See
    [reconciling](../guide/recipes.md#reconcile-a-bank-export-with-a-ledger).

    - match: {table: "context:orders", on: country, within: {amount: 0.01, ordered: 3 days}, similar: {status: 0.85}}
    """
    from pipecfg.tables.pairing import pair_rows

    if not (on or within or similar):
        raise UsageError("'match' needs 'on', 'within' or 'similar', which say what makes a pair")
    criteria = partial(_criteria, on, within or {}, similar or {})

    def compared(side: int, *plans: Plan) -> Plan:
        return Select(plans[side], {name: values[side] for name, values in criteria(*plans).values.items()})

    left, right = input.then(partial(compared, 0), table).parents
    sides = [left.then(partial(compared, side), right) for side in (0, 1)]
    # The pairs name rows by their numbers, so each table must be computed only once.
    waiting = [side for side in dict.fromkeys([left, right]) if side.plan.materialized is None and not side.plan.held]
    if waiting and not context.checking:
        flush_with(*map(Hold, waiting))
    frames = [pl.DataFrame(schema=dict(side.columns)) if context.checking else side.collect() for side in sides]
    found = criteria(left.plan, right.plan)
    keys = [name for name in found.values if name not in found.outputs]
    rows = pair_rows(frames[0], frames[1], keys, found.within, found.similar)
    pairs = sides[0].then(partial(_foreseen, rows.schema), sides[1]) if context.checking else to_table(rows)
    return left.then(partial(_side_by_side, found), right, pairs)


def _criteria(
    on: Keys | None, within: Mapping[str, str], similar: Mapping[str, float], left: Plan, right: Plan
) -> _Criteria:
    from pipecfg.tables.pairing import Likeness, Tolerance

    with about("on"):
        found = _Criteria(find_pairs(on, left.columns, right.columns), {}, [], [], {})
        for number, (ours, theirs) in enumerate(found.on):
            left.require_keys([ours])
            right.require_keys([theirs])
            both: list[Expression] = [left.column(ours), right.column(theirs)]
            dtype = common_type(both[0].type, both[1].type)
            found.values[f"on {number}"] = [widen(key, dtype) for key in both] if dtype else unify(both, "'on'")
    with about("within"):
        for number, (written, amount) in enumerate(within.items()):
            name, both = _in_both(written, left, right)
            found.values[working := f"within {number}"] = both = _on_one_scale(name, both)
            found.within.append(Tolerance(working, _amount(amount, both[0].type)))
            found.outputs[working] = f"{name}_difference"
    with about("similar"):
        for number, (written, least) in enumerate(similar.items()):
            name, both = _in_both(written, left, right)
            if other := next((text.type for text in both if widened_type(text.type) not in (TEXT, EMPTY)), None):
                raise ColumnTypeError(f"'similar' needs text, but '{name}' is {type_name(other)}; use `within`", name)
            if not 0 <= least <= 1:
                raise UsageError(f"'similar' takes a number from 0 to 1, such as 0.85, not {least:g}", written)
            found.values[working := f"similar {number}"] = [cast(text, TEXT) for text in both]
            found.similar.append(Likeness(working, least))
            found.outputs[working] = f"{name}_similarity"
    for name in (name for name in (STATUS, *found.outputs.values()) if name in left.columns):
        raise UsageError(f"'match' adds the column '{name}', which the input has already; drop or rename that")
    return found


def _in_both(name: str, left: Plan, right: Plan) -> tuple[str, list[Expression]]:
    ours = find_column(name, left.columns)
    try:
        return ours, [left.column(ours), right.column(find_column(name, right.columns))]
    except UnknownColumn:
        raise unknown_column(name, right.columns, " in the other table") from None


def _on_one_scale(name: str, columns: Sequence[Expression]) -> list[Expression]:
    values = [cast(value, widened_type(value.type)) for value in map(by_value, columns)]
    for dtype in (value.type for value in values):
        if not (dtype.is_numeric() or isinstance(dtype, pl.Date | pl.Datetime) or dtype == EMPTY):
            raise ColumnTypeError(f"'within' needs numbers or dates, but '{name}' is {type_name(dtype)}", name)
    shared = shared_type(((name, value.type) for value in values), "cast one of them")
    return [widen(value, shared) for value in values]


def _amount(text: str, dtype: pl.DataType) -> Decimal:
    """Return a tolerance as it is written, or an interval's seconds."""
    if dtype == EMPTY:  # nothing matches, whatever it is
        return Decimal(0)
    distance = parse_distance(text, dtype, "within", is_step=False)
    if distance.has_months:
        raise UsageError(f"months differ in length, so give 'within' in days, not as '{text}'", text)
    return Decimal(text if dtype.is_numeric() else repr(distance.size))


def _foreseen(columns: Columns, ours: Plan, theirs: Plan) -> Plan:
    """Return the checker's stand-in for the pairs, which shows `lineage` what they are made from."""
    both = joined(ours, theirs, [], "cross")
    used = {name: both.kept([name, f"{name}_right"] if name in ours.columns else None) for name in columns}
    return Select(both, {name: Call(dtype, "match", tuple(used[name].values())) for name, dtype in columns.items()})


def _side_by_side(found: _Criteria, left: Plan, right: Plan, pairs: Plan) -> Plan:
    """Return the left rows with their partners, and then the other right rows. A key appears once, as in a join."""
    row, paired, partner = (spare_name(name, left.columns, right.columns) for name in (" row", " paired", " partner"))
    added = {STATUS: literal("both")} | {name: pairs.column(working) for working, name in found.outputs.items()}
    links = Select(pairs, {paired: pairs.column("left"), partner: pairs.column("right")} | added)
    ours: Plan = Join(Select(left, left.kept() | {row: row_number_over(())}), links, [(row, paired)], "left")
    ours = Select(ours, ours.kept() | {STATUS: call("coalesce", ours.column(STATUS), literal("left"))})

    shared = {pair: dtype for pair in found.on if (dtype := common_type(left.columns[pair[0]], right.columns[pair[1]]))}
    hidden = {name: spare_name(f" key {name}", ours.columns, right.columns) for _, name in shared}
    theirs = {hidden.get(name, name): column for name, column in right.kept().items()}
    both = joined(ours, Select(right, theirs | {partner: row_number_over(())}), [(partner, partner)], "full")

    working = {row, paired, partner, *added, *hidden.values()}
    outputs = both.kept([*(name for name in both.columns if name not in working), *added])
    for (name, other), dtype in reversed(shared.items()):
        keys = widen(both.column(name), dtype), widen(both.column(hidden[other]), dtype)
        outputs[name] = Call(mixed_type([key.type for key in keys]), "coalesce", keys)
    return Select(both, outputs | {STATUS: call("coalesce", both.column(STATUS), literal("right"))})
