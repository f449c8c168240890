"""Random chains of table strategies, each with the DuckDB query that gives the same rows in the same order.

Every query carries the row's place in the column `_n`. Floats are multiples of a quarter, so their sums are exact.
"""

import random
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal

import duckdb
import polars as pl

POOLS = {
    "integer": (pl.Int64, [0, 1, 2, 3, -2]),
    "float": (pl.Float64, [0.0, 1.0, 2.0, 0.25, -1.5]),
    "decimal": (pl.Decimal(8, 2), [Decimal(each) for each in ("0", "1", "2", "0.25", "-1.5")]),
    "text": (pl.String, ["a", "b", "", "B", "é"]),
    "boolean": (pl.Boolean, [True, False]),
    "date": (pl.Date, [date(2024, 1, 31), date(2024, 2, 29), date(1969, 7, 20)]),
    "timestamp": (pl.Datetime("us"), [datetime(2024, 1, 31), datetime(2024, 1, 31, 10), datetime(2024, 2, 29)]),
}
NUMBERS, MOMENTS = ("integer", "float", "decimal"), ("date", "timestamp")
FORMULAS = {  # by the kind of their result; each field is a column of that kind
    "integer": [
        "{integer} + {integer}", "{integer} * 2 - 1", "coalesce({integer}, 7)", "length({text})", "year({date})", "5",
        "case when {boolean} then {integer} else 0 end", "count(*) over (partition by {any})",
        "rank() over (partition by {any} order by {any} desc)", "max({integer}) over (order by {any})",
    ],
    "float": ["{float} + {integer}", "abs({float})", "{integer} / 4", "sum({float}) over (partition by {any})"],
    "decimal": ["{decimal} + {decimal}", "-{decimal}", "min({decimal}) over ()"],
    "text": ["{text} || 'x'", "upper({text})", "cast({integer} as text)", "nullif({text}, 'a')", "'k'"],
    "boolean": [
        "{integer} > 0", "{any} is not null", "{text} <> 'a'", "{float} <= {integer}", "{decimal} >= 0.25",
        "{boolean} or {integer} in (1, 2)", "{date} < {timestamp}", "dense_rank() over (order by {any}) <= 2",
        "count(*) over (partition by {any}) > 1", "true",
    ],
    "date": ["{date} + 1", "cast({timestamp} as date)"],
}  # fmt: skip
AGGREGATES = {
    "integer": ["count(*)", "count({any})", "count(distinct {any})", "sum({integer})", "max({integer})"],
    "float": ["sum({float})", "min({float}) filter (where {boolean})"],
    "decimal": ["sum({decimal})"],
    "text": ["min({text})", "first({text}@)", "last({text}@)", "string_agg({text}, '-'@)"],  # @: in row order
    "date": ["max({date})"],
}


@dataclass
class Chain:
    """`steps` start from the table `input`, and name the others as `context:NAME`."""

    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    steps: list[dict] = field(default_factory=list)
    queries: list[str] = field(default_factory=list)  # each reads the one before it as `t`

    def expected(self):
        with duckdb.connect(config={"threads": 1}) as oracle:
            for name, table in self.tables.items():
                oracle.register(name, table.with_row_index("_n").to_arrow())
            for query in ["from input", *self.queries]:
                oracle.execute(f"create or replace table t as {query}")
            return oracle.sql("select * exclude _n from t order by _n").pl()


def random_chain(seed, most_steps=6):
    maker = _Maker(random.Random(seed))
    moves = [getattr(maker, name) for name in MOVES]
    for _ in range(maker.chance.randint(1, most_steps)):
        maker.chance.choice(moves)()
    return maker.chain


def _place(*order):
    return f"row_number() over (order by {', '.join(order)}) as _n"


class _Maker:
    def __init__(self, chance):
        self.chance, self.chain, self.named = chance, Chain(), 0
        self.kinds = {self.new_name(): kind for kind in [*POOLS, "integer", "text"]}
        self.table(self.kinds, "input", rows=chance.choice([0, 1, 8, 20, 20, 40]))

    def new_name(self):
        self.named += 1
        return f"c{self.named}"

    def table(self, kinds, name=None, rows=None):
        name = name or f"other{len(self.chain.tables)}"
        rows = self.chance.choice([0, 1, 4, 7, 7]) if rows is None else rows
        columns = []
        for column, kind in kinds.items():
            dtype, pool = POOLS[kind]
            values = self.chance.choices([None] if self.chance.random() < 0.05 else [*pool, None], k=rows)
            columns.append(pl.Series(column, values, dtype))
        self.chain.tables[name] = pl.DataFrame(columns)
        return name

    def add(self, step, query, kinds=None):
        self.chain.steps.append(step)
        self.chain.queries.append(query)
        self.kinds = kinds or self.kinds

    def some(self, most, least=1):
        return self.chance.sample(list(self.kinds), self.chance.randint(least, min(most, len(self.kinds))))

    def of(self, *kinds):
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def formula(self, formulas, kinds):
        """The kind and the text of one that the columns allow."""
        while True:
            kind = self.chance.choice(list(kinds))
            text = self.chance.choice(formulas[kind])
            for wanted, names in {"any": list(self.kinds), **{each: self.of(each) for each in POOLS}}.items():
                while names and f"{{{wanted}}}" in text:
                    text = text.replace(f"{{{wanted}}}", self.chance.choice(names), 1)
            if "{" not in text:
                return kind, text

    def akin(self, kind):
        return self.chance.choice(next((family for family in (NUMBERS, MOMENTS) if kind in family), [kind]))

    def select(self):
        names = self.some(6)
        self.add({"select": names}, f"select {', '.join(names)}, _n from t", {n: self.kinds[n] for n in names})

    def drop(self):
        [name] = self.some(1)
        if rest := {each: kind for each, kind in self.kinds.items() if each != name}:
            self.add({"drop": name}, f"select * exclude {name} from t", rest)

    def rename(self):
        [old], new = self.some(1), self.new_name()
        kinds = {new if name == old else name: kind for name, kind in self.kinds.items()}
        self.add({"rename": {old: new}}, f"select * rename ({old} as {new}) from t", kinds)

    def derive(self):
        formulas, query = {}, "from t"
        for name in self.chance.sample([self.new_name(), self.new_name(), *self.some(1)], self.chance.randint(1, 3)):
            kind, formulas[name] = self.formula(FORMULAS, FORMULAS)
            value = f"{_typed(formulas[name], kind)} as {name}"
            query = f"select {f'* replace ({value})' if name in self.kinds else f'*, {value}'} from ({query})"
            self.kinds = self.kinds | {name: kind}
        self.add({"derive": formulas}, query)

    def cast(self):
        for name in self.of("integer", "date")[:1]:
            kind = self.chance.choice(["text", "float" if self.kinds[name] == "integer" else "timestamp"])
            query = f"select * replace ({_typed(name, kind)} as {name}) from t"
            self.add({"cast": {name: kind}}, query, self.kinds | {name: kind})

    def fill(self):
        [name] = self.some(1)
        value = self.chance.choice(POOLS[self.kinds[name]][1])
        self.add({"fill": {name: str(value)}}, f"select * replace (coalesce({name}, '{value}') as {name}) from t")

    def filter(self):
        _, condition = self.formula(FORMULAS, ["boolean"])
        self.add({"filter": condition}, f"select * exclude kept from (select *, {condition} as kept from t) where kept")

    def sort(self):
        ways = ["", " desc", " asc", " nulls first", " desc nulls first"]
        keys = [name + self.chance.choice(ways) for name in self.some(3)]
        self.add({"sort": keys}, f"select * exclude _n, {_place(*keys, '_n')} from t")

    def limit(self):
        rows = self.chance.choice([0, 1, 3, 6, 12, 12])
        self.add({"limit": rows}, f"from t order by _n limit {rows}")

    def distinct(self):
        keys = self.some(2, least=0)
        first = f"row_number() over (partition by {', '.join(keys or self.kinds)} order by _n) = 1"
        self.add({"distinct": {"columns": keys or None}}, f"from t qualify {first}")

    def aggregate(self):
        keys = self.some(2, least=0)
        outputs = {self.new_name(): self.formula(AGGREGATES, AGGREGATES) for _ in range(3)}
        values = [f"{_typed(text.replace('@', ' order by _n'), kind)} as {n}" for n, (kind, text) in outputs.items()]
        self.add(
            {"aggregate": {"by": keys} | {name: text.replace("@", "") for name, (_, text) in outputs.items()}},
            f"select {', '.join([*keys, *values])}, min(_n) as _n from t group by {', '.join(keys) or '()'}",
            {name: self.kinds[name] for name in keys} | {name: kind for name, (kind, _) in outputs.items()},
        )

    def join(self):
        how = self.chance.choice(["inner", "left", "right", "full", "semi", "anti", "cross"])
        keys = {name: self.new_name() for name in ([] if how == "cross" else self.some(2))}
        theirs = {other: self.akin(self.kinds[name]) for name, other in keys.items()}
        carried = {self.new_name(): self.chance.choice(list(POOLS))}
        other = self.table(theirs | carried)
        step = {
            "join": {"table": f"context:{other}", "how": how} | ({"on": keys, "expect": "many-to-many"} if keys else {})
        }
        on = " and ".join(f"{name} = {key}" for name, key in keys.items())
        source = f"from t {how} join {other} r {on and f'on {on}'}"
        if how in ("semi", "anti"):
            return self.add(step, source)
        merged = keys if how in ("right", "full") else {}
        names = [f"coalesce({name}, {merged[name]}) as {name}" if name in merged else name for name in self.kinds]
        kinds = self.kinds | {name: _wider(self.kinds[name], theirs[key]) for name, key in merged.items()} | carried
        return self.add(step, f"select {', '.join([*names, *carried])}, {_place('t._n', 'r._n')} {source}", kinds)

    def asof(self):
        if not (moments := self.of(*NUMBERS, *MOMENTS)):
            return
        when, since, value = self.chance.choice(moments), self.new_name(), self.new_name()
        keys = {name: self.new_name() for name in self.some(1, least=0) if name != when}
        carried = {since: self.akin(self.kinds[when]), value: "text"}
        other = self.table({key: self.akin(self.kinds[name]) for name, key in keys.items()} | carried)
        how = self.chance.choice(["inner", "left"])
        on = " and ".join([f"{when} >= {since}", *(f"{name} = {key}" for name, key in keys.items())])
        self.add(
            {"join": {"table": f"context:{other}", "how": how, "on": keys or None, "asof": {when: since}}},
            f"select t.*, {since}, {value} from t {how} join {other} r on {on} "
            f"qualify row_number() over (partition by t._n order by {since} desc, r._n desc) = 1",
            self.kinds | carried,
        )

    def union(self):
        theirs = {name: self.akin(self.kinds[name]) for name in self.some(4)} | {self.new_name(): "text"}
        other = self.table(theirs)
        both = f"select *, 0 as part from t union all by name select *, 1 as part from {other}"
        kinds = self.kinds | {name: _wider(self.kinds.get(name, kind), kind) for name, kind in theirs.items()}
        query = f"select * exclude (_n, part), {_place('part', '_n')} from ({both})"
        self.add({"union": [f"context:{other}"]}, query, kinds)

    def unpivot(self):
        kind = self.kinds[self.some(1)[0]]
        melted, name, value = self.of(kind)[:3], self.new_name(), self.new_name()
        kept = {each: self.kinds[each] for each in self.kinds if each not in melted}
        parts = " union all ".join(
            f"select {', '.join([*kept, '_n'])}, '{each}' as {name}, {each} as {value}, {place} as part from t"
            for place, each in enumerate(melted)
        )
        self.add(
            {"unpivot": {"columns": melted, "name": name, "value": value}},
            f"select * exclude (_n, part), {_place('_n', 'part')} from ({parts})",
            kept | {name: "text", value: kind},
        )

    def check(self):
        [name] = self.some(1)
        self.add({"check": f"{name} = {name}"}, "from t")


def _typed(formula, kind):
    sql_type = {"integer": "bigint", "float": "double", "decimal": "decimal(18,2)"}.get(kind, kind)
    return f"cast({formula} as {sql_type})"


def _wider(one, other):
    return max(one, other, key=lambda kind: {"decimal": 1, "float": 2, "timestamp": 1}.get(kind, 0))


MOVES = [
    *("select", "drop", "rename", "derive", "derive", "cast", "fill", "filter", "filter", "sort", "sort", "limit"),
    *("distinct", "aggregate", "join", "join", "join", "asof", "union", "unpivot", "check"),
]
