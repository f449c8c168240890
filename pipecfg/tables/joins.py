"""A join as users mean it: keys appear once, under the left name, and other clashes get `_right`."""

from collections.abc import Iterable, Sequence

from pipecfg.tables.columns import EMPTY, INTEGER
from pipecfg.tables.expr.distances import parse_distance
from pipecfg.tables.expr.functions import call
from pipecfg.tables.expr.literals import literal
from pipecfg.tables.expr.tree import Call, Expression, Literal
from pipecfg.tables.plan import Filter, How, Join, Plan, Select, spare_name
from pipecfg.tables.unions import shared_type, widen

Pair = tuple[str, str]


def joined(
    left: Plan, right: Plan, keys: Sequence[Pair], how: How, asof: Pair | None = None, within: str | None = None
) -> Plan:
    matched = {theirs for _, theirs in keys}
    carried: dict[str, Expression] = {}
    for name in (name for name in right.columns if name not in matched):
        new = name
        while new in left.columns or new in carried or (new != name and new in right.columns):
            new += "_right"
        carried[new] = right.column(name)

    ours, theirs, pairs = left.kept(), dict(carried), []
    for index, (one, other) in enumerate([*keys, *filter(None, [asof])]):
        dtype = shared_type([(one, left.columns[one]), (other, right.columns[other])], "cast one of them to join")
        dtype = INTEGER if dtype == EMPTY else dtype
        pair = spare_name(f"left key {index}", ours, theirs), spare_name(f"right key {index}", ours, theirs)
        pairs.append(pair := (one if left.columns[one] == dtype else pair[0], pair[1]))
        ours[pair[0]], theirs[pair[1]] = widen(left.column(one), dtype), widen(right.column(other), dtype)

    sides = Select(left, ours), Select(right, theirs)
    join: Plan = Join(*sides, pairs[: len(keys)], how if within is None else "left", pairs[-1] if asof else None)
    if asof and within is not None:
        if left.columns[asof[0]] == right.columns[asof[1]] == EMPTY:  # nothing matches, whatever the distance
            within = "0"
        join = _without_old_matches(join, pairs[-1], within, how, carried)
    outputs = join.kept([*left.columns, *(() if how in ("semi", "anti") else carried)])
    if how in ("right", "full"):
        for (name, _), pair in list(zip(keys, pairs, strict=False))[::-1]:  # a column in two keys takes its first
            outputs[name] = Call(join.columns[pair[0]], "coalesce", tuple(map(join.column, pair)))
    return Select(join, outputs)


def _without_old_matches(join: Plan, asof: Pair, within: str, how: How, carried: Iterable[str]) -> Plan:
    """Turn a left as-of join into one of the kind `how`, in which a row older than `within` is no match."""
    ours, theirs = map(join.column, asof)
    oldest = call("-", ours, parse_distance(within, ours.type, "within", is_step=False).value)
    matches = call("coalesce", call(">=", theirs, oldest), literal(False))
    if how != "left":
        return Filter(join, call("not", matches) if how == "anti" else matches)
    columns = join.kept(carried).items()
    return Select(
        join,
        join.kept()
        | {name: Call(each.type, "case", (matches, each, Literal(each.type, None))) for name, each in columns},
    )
