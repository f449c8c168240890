"""A join as users mean it: keys appear once, under the left name, and other clashes get `_right`."""

from collections.abc import Sequence

from pipecfg.tables.columns import EMPTY, INTEGER
from pipecfg.tables.expr.tree import Call, Expression
from pipecfg.tables.plan import How, Join, Plan, Select, spare_name
from pipecfg.tables.unions import shared_type, widen

Pair = tuple[str, str]


def joined(left: Plan, right: Plan, keys: Sequence[Pair], how: How, asof: Pair | None = None) -> Plan:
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

    join = Join(Select(left, ours), Select(right, theirs), pairs[: len(keys)], how, pairs[-1] if asof else None)
    outputs = join.kept([*left.columns, *(() if how in ("semi", "anti") else carried)])
    if how in ("right", "full"):
        for (name, _), pair in list(zip(keys, pairs, strict=False))[::-1]:  # a column in two keys takes its first
            outputs[name] = Call(join.columns[pair[0]], "coalesce", tuple(map(join.column, pair)))
    return Select(join, outputs)
