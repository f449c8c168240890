"""Follows the columns of a query's tables through the query: how it uses each, and what its results are made from.

Where the syntax leaves a doubt, a column counts as used, and as used as text. A doubt can so refuse a query, but not
change its answer.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import polars as pl

from pipecfg.column import EMPTY, deduplicate_names, mixed_type, reading_of, with_constants
from pipecfg.engines.duckdb import database
from pipecfg.errors import ColumnTypeError
from pipecfg.expressions.coercion import for_ordering
from pipecfg.expressions.signatures import DATE_PARTS
from pipecfg.sql.query.syntax import DuckQuery, Node, descendants, parts_of
from pipecfg.tables.plan import Plan

Source = tuple[str, str]  # a table and one of its columns
# A column is `shown` where it is given out or tested for equality, and `text` where a function takes it as it is.
# `order` and `mixed`, which is with other text or into a list, matter only for ordered categories.
Use = Literal["shown", "key", "text", "value", "order", "mixed"]
# A `label` is text in quotes that is one of the ordered categories which it is mixed with.
# A `list` has the copied cells as its items.
Kind = Literal["text", "label", "list", "not text", "unknown"]

_BY_SIZE = re.compile("LESSTHAN|GREATERTHAN|BETWEEN")
_CALENDAR = (*DATE_PARTS, "date_part", "dayname", "monthname", "last_day", "strftime")  # to which nanoseconds are alike
_DECIMALS = ("DECIMAL", "DEC", "NUMERIC")
_VALUE_TYPES = re.compile("int|long|short|float|double|real|dec|numeric|date|time", re.IGNORECASE)


@dataclass(frozen=True)
class Value:
    """What is known of an expression. Null has nothing set."""

    made_from: frozenset[Source] = frozenset()
    copies: frozenset[Source] = frozenset()  # the columns whose cells it hands on unchanged
    kinds: frozenset[Kind] = frozenset()  # what else it may hold
    has_decimal_cast: bool = False
    text: str | None = None  # if it is text in quotes
    constants: frozenset[str] = frozenset()  # text in quotes among the copied cells, which is read as they are


class Field(NamedTuple):
    """A column of a table or subquery. One without a name stands for any number of columns that are not known."""

    table: str
    name: str | None
    value: Value
    is_merged: bool = False  # by USING, so that only `table.name` reaches it


@dataclass(frozen=True)
class _Scope:
    levels: Sequence[Sequence[Field]] = ()  # the nearest first
    ctes: Mapping[str, Sequence[Field]] = field(default_factory=dict)

    def within(self, *levels: Sequence[Field]) -> "_Scope":
        return replace(self, levels=[*levels, *self.levels])


def _either(values: Iterable[Value]) -> Value:
    both = Value()
    for value in values:
        both = Value(
            both.made_from | value.made_from,
            both.copies | value.copies,
            both.kinds | value.kinds,
            both.has_decimal_cast or value.has_decimal_cast,
            constants=both.constants | value.constants,
        )
    return both


def _computed(kind: Kind, *operands: Value) -> Value:
    return _also_from(Value(kinds=frozenset([kind])), operands)


def _also_from(value: Value, operands: Iterable[Value]) -> Value:
    return replace(_either([value, *operands]), copies=value.copies, kinds=value.kinds, constants=value.constants)


def _refuse_constants(value: Value) -> None:
    """Refuse to take text in quotes by its value. DuckDB is given only columns so."""
    if value.copies and value.constants:
        name, text = min(value.copies)[1], min(value.constants)
        raise ColumnTypeError(f"this query needs '{text}' beside '{name}' as a number; write it as a plain one", name)


class ColumnUses:
    """Goes through a query once, resolving its names as DuckDB will, and notes each use of a table's column."""

    def __init__(self, query: DuckQuery, tables: Mapping[str, Plan]) -> None:
        self._tables = tables
        self.uses: dict[Source, set[Use]] = defaultdict(set)  # with an entry for each column that the query needs
        self.excluded: set[Source] = set()  # named in an EXCLUDE
        self.sort_keys: set[frozenset[Source]] = set()  # for each key, the columns that it copies
        self.selectors: set[Source] = set()  # the columns by which rows are filtered, joined or grouped
        self._outputs = self._query(query.root, _Scope())
        self._use("shown", *(output.value for output in self._outputs))

    def type_of(self, source: Source) -> pl.DataType:
        return self._tables[source[0]].columns[source[1]]

    def results(self, names: Sequence[str]) -> list[Value]:
        """Return the value of each of the query's columns, given the names that DuckDB has for them."""
        if len(names) == len(self._outputs) and all(output.name is not None for output in self._outputs):
            return [output.value for output in self._outputs]
        unnamed = _computed("unknown", *(output.value for output in self._outputs if not output.name))
        matches = ([output.value for output in self._outputs if output.name == name.casefold()] for name in names)
        return [_either(values) if values else unnamed for values in matches]

    # Uses

    def _use(self, use: Use | None, *values: Value) -> None:
        """Note a use of the columns that the values copy. With None, the query only needs them to be there."""
        if use == "value":
            _refuse_constants(_either(values))
        for source in _either(values).copies:
            self.uses[source].update([use] if use else [])
        if use == "key":
            self.selectors |= _either(values).made_from

    def _is_text(self, source: Source) -> bool:
        return self.type_of(source).base_type() in (pl.String, pl.Enum, pl.Categorical, pl.Null)

    def _is_not_text(self, value: Value) -> bool:
        return "not text" in value.kinds or not all(map(self._is_text, value.copies))

    def _orders_by_value(self, value: Value) -> bool:
        """Return whether the value is only text that is read by its value, such as `$1,200.50`."""
        columns = [self._tables[table].column(name) for table, name in value.copies]
        typed = [column for column in columns if column.type != EMPTY]
        return not value.kinds and bool(typed) and all(for_ordering(column) is not column for column in typed)

    def _note_order(self, *values: Value) -> None:
        """Note that the values are ordered. Refuse categories that are mixed with text, which loses their order."""
        self._use("order", both := _either(values))
        dtypes = {self.type_of(source) for source in both.copies} - {EMPTY}
        for source in sorted(both.copies) if both.kinds or len(dtypes) > 1 else ():
            if isinstance(dtype := self.type_of(source), pl.Enum) and not dtype.categories.is_sorted():
                raise ColumnTypeError(
                    f"this query would compare '{source[1]}' by its letters, not in its order; "
                    "list the labels with `in`, compare in an earlier step, or cast it to text",
                    source[1],
                )

    def _sort_by(self, value: Value) -> None:
        self._note_order(value)
        if self._orders_by_value(value):
            _refuse_constants(value)
            self.sort_keys.add(value.copies)
        else:
            self._use("shown", value)

    def _compare(self, comparison: str, values: Sequence[Value]) -> None:
        both = _either(values)
        if _BY_SIZE.search(comparison):
            self._extreme(values)
        elif self._is_not_text(both):
            self._use("value", self._text_part(both))
            self._use("key" if all(value.copies for value in values) else "shown", self._other_part(both))
        else:
            self._use("shown", both)

    def _extreme(self, values: Sequence[Value]) -> Value:
        """Note that the values are compared by size, and return the one that is picked."""
        self._note_order(*values)
        by_value = [value for value in values if self._orders_by_value(value)]
        self._use("value", *by_value)
        self._use("shown", *(value for value in values if value not in by_value))
        return _computed("not text", *values) if by_value else _either(values)

    def _text_part(self, value: Value) -> Value:
        return replace(value, copies=frozenset(filter(self._is_text, value.copies)))

    def _other_part(self, value: Value) -> Value:
        return replace(value, copies=value.copies - self._text_part(value).copies)

    def _stack(self, values: Sequence[Value]) -> Value:
        """Return the value of a column that has these below one another. Text beside numbers is taken by its value."""
        both = _either(values)
        if self._is_not_text(both):
            self._use("value", self._text_part(both))
            return self._other_part(both)
        dtypes = {self.type_of(source) for source in both.copies} - {EMPTY}
        return self._plain_text(both) if both.kinds or len(dtypes) > 1 else both

    def _choose(self, values: Sequence[Value], *, is_case: bool = False) -> Value:
        """Return the value of an expression that gives one of these."""
        both = _either(values)
        dtype = self.type_of(min(both.copies)) if both.copies else None
        if isinstance(dtype, pl.Enum) and all(self.type_of(source) == dtype for source in both.copies):
            others = [value for value in values if value.kinds - {"label"}]
            if is_case and not others:  # text here, but categories in DuckDB
                return replace(both, kinds=frozenset(["text"]))
            if not is_case and all(value.text in dtype.categories.to_list() for value in others):
                return replace(both, kinds=frozenset(["label"] if both.kinds else []))
        constants = [value.text for value in values if value.text is not None]
        cells = _either(value for value in values if value.text is None)
        dtypes = [self.type_of(source) for source in sorted(cells.copies)]
        is_copied_text = dtypes and not cells.kinds and all(dtype == pl.String for dtype in dtypes)
        if constants and is_copied_text and reading_of(with_constants(mixed_type(dtypes), constants)):
            return replace(cells, constants=cells.constants.union(constants))
        return self._stack(values)

    def _listed(self, values: Sequence[Value]) -> Value:
        """Return the value of a list of these. Its items keep their reading, but not an order of categories."""
        item = self._stack(values)
        if item.copies and not item.kinds and all(self.type_of(source) == pl.String for source in item.copies):
            return replace(item, kinds=frozenset(["list"]))
        return _computed("unknown", self._plain_text(item))

    def _plain_text(self, value: Value) -> Value:
        self._use("shown", value)
        self._use("mixed", value)
        kinds = value.kinds | _computed("text").kinds if self._text_part(value).copies else value.kinds
        return replace(value, copies=frozenset(), kinds=kinds - {"list"}, constants=frozenset())

    # Queries and tables

    def _query(self, node: Node, scope: _Scope) -> list[Field]:
        for cte in node.get("cte_map", {}).get("map", ()):
            fields = self._renamed(self._query(cte["value"]["query_node"], scope), cte["value"].get("aliases", ()))
            scope = replace(scope, ctes={**scope.ctes, cte["key"].casefold(): fields})
        if "select_list" in node:
            return self._select(node, scope)
        if node["type"] == "RECURSIVE_CTE_NODE":
            outputs = self._renamed(self._query(node["left"], scope), node.get("aliases", ()))
            for _ in range(len(outputs)):  # each round can move a value on by one column
                inner = replace(scope, ctes={**scope.ctes, node["cte_name"].casefold(): outputs})
                outputs = self._set_operation([outputs, self._query(node["right"], inner)], by_name=False)
        else:
            sides = [self._query(side, scope) for side in node["children"]]
            outputs = self._set_operation(sides, by_name=node["setop_type"] == "UNION_BY_NAME")
        if not node.get("union_all") and not (node.get("setop_all", True) and "UNION" in node.get("setop_type", "")):
            self._use("key", *(output.value for output in outputs))
        self._modifiers(node, outputs, scope.within(outputs))
        return outputs

    def _set_operation(self, sides: Sequence[Sequence[Field]], *, by_name: bool) -> list[Field]:
        fields = [column for side in sides for column in side]
        self._use(None, *(column.value for column in fields))
        if by_name:
            names = dict.fromkeys(column.name for column in fields)
            rows = [[column for column in fields if column.name == name] for name in names]
        elif len(set(map(len, sides))) == 1 and all(column.name is not None for column in fields):
            rows = [list(row) for row in zip(*sides, strict=True)]
        else:
            self._use("text", *(column.value for column in fields))
            return [Field("", None, _computed("unknown", *(column.value for column in fields)))]
        return [Field("", row[0].name, self._stack([column.value for column in row])) for row in rows]

    def _select(self, node: Node, outer: _Scope) -> list[Field]:
        fields = self._table(node["from_table"], outer)
        outputs: list[Field] = []
        scope = outer.within(fields, aliases := list[Field]())
        for item in node["select_list"]:
            outputs += (made := self._expand(item, scope))
            aliases += made if "alias" in item else []
            if node.get("aggregate_handling") == "FORCE_AGGREGATES" and not any(map(_is_aggregate, descendants(item))):
                self._use("key", *(output.value for output in made))
        for key in node.get("group_expressions", ()):
            for part in _arguments(key) if key.get("function_name") == "row" else [key]:
                self._use("key", *(_at_position(part, outputs) or self._values(part, scope)))
        self._condition(node.get("where_clause"), scope)
        inside = {name for part in descendants(node.get("having", {})) if _is_aggregate(part) for name in _names(part)}
        grouped = {name for key in node.get("group_expressions", ()) for name in _names(key)}
        first = [alias for alias in aliases if alias.name not in inside | grouped]  # HAVING prefers these to a column
        self._condition(node.get("having"), replace(scope, levels=[first, *scope.levels]) if first else scope)
        self._condition(node.get("qualify"), scope)
        self._modifiers(node, outputs, scope)
        return outputs

    def _condition(self, node: Node | None, scope: _Scope) -> None:
        if node:
            self.selectors |= _either(self._values(node, scope)).made_from

    def _modifiers(self, node: Node, outputs: Sequence[Field], scope: _Scope) -> None:
        """Follow DISTINCT, ORDER BY and LIMIT."""

        def values_of(key: Node) -> list[Value]:
            names = [name.casefold() for name in key.get("column_names", ())]
            if key.get("class") == "STAR" and "expr" not in key:
                return [output.value for output in outputs]
            named = [output.value for output in outputs if [output.name] == names]
            return named or _at_position(key, outputs) or self._values(key, scope)

        for modifier in node.get("modifiers", ()):
            if modifier["type"] == "DISTINCT_MODIFIER":
                keys = modifier.get("distinct_on_targets", [{"class": "STAR"}])
                self._use("key", *(value for key in keys for value in values_of(key)))
                continue
            for key in _operands(modifier):
                for value in values_of(key):
                    self._sort_by(value)

    def _table(self, node: Node, scope: _Scope) -> list[Field]:
        name = node.get("table_name", "").casefold()
        match node["type"]:
            case "EMPTY":
                return []
            case "JOIN":
                return self._join(node, scope)
            case "BASE_TABLE" if name in scope.ctes:
                fields = list(scope.ctes[name])
            case "BASE_TABLE":
                table = next(table for table in self._tables if table.casefold() == name)
                sources = (frozenset([(table, column)]) for column in self._tables[table].columns)
                fields = [Field("", min(source)[1].casefold(), Value(source, source)) for source in sources]
            case "SUBQUERY":
                fields = self._query(node["subquery"]["node"], scope)
            case "EXPRESSION_LIST":
                columns = zip(
                    *([_either(self._values(cell, scope)) for cell in row] for row in node["values"]), strict=False
                )
                fields = [Field("", f"col{index}", self._stack(cells)) for index, cells in enumerate(columns)]
            case "TABLE_FUNCTION":
                name, value = node["function"]["function_name"].lower(), _either(self._values(node["function"], scope))
                if name in ("range", "generate_series"):
                    fields = [Field("", name, _computed("not text", value))]
                else:
                    fields = [Field("", name if value.copies else None, value)]  # only `unnest` copies
            case "PIVOT":
                fields = self._pivot(node, scope)
            case _:  # DESCRIBE or SUMMARIZE
                values = [output.value for output in self._query(node["query"], scope)]
                self._use("shown", *values)
                fields = [Field("", None, _computed("unknown", *values))]
        table = node.get("alias", name).casefold()
        return [column._replace(table=table) for column in self._renamed(fields, node.get("column_name_alias", ()))]

    def _renamed(self, fields: Sequence[Field], aliases: Sequence[str]) -> list[Field]:
        """Return the fields under the names that they have from outside, where no name stands twice."""
        renamed, rest = [], list(fields)
        for alias in aliases:
            if rest and rest[0].name is not None:
                renamed.append(rest.pop(0)._replace(name=alias.casefold()))
            else:
                self._use("text", *(values := [column.value for column in rest]))
                renamed.append(Field("", alias.casefold(), _computed("unknown", *values)))
        renamed += rest
        names = [column.name or "" for column in renamed]
        self._use(None, *(column.value for column in renamed if aliases or names.count(column.name or "") > 1))
        unique = zip(renamed, deduplicate_names(names), strict=True)
        return [column._replace(name=column.name and name) for column, name in unique]

    def _join(self, node: Node, scope: _Scope) -> list[Field]:
        left = self._table(node["left"], scope)
        right = self._table(node["right"], scope.within(left))
        self._condition(node.get("condition"), scope.within([*left, *right]))
        shared = [name.casefold() for name in node.get("using_columns", ())]
        if node.get("ref_type") == "NATURAL":
            self._use(None, *(column.value for column in (*left, *right)))
            shared = [column.name for column in left if column.name and _named(right, column.name)]
        for name in shared:
            sides = [_either(column.value for column in _named(side, name)) for side in (left, right)]
            self._compare("EQUAL", sides)
            self.selectors |= _either(sides).made_from
            kept = self._stack(sides) if node["join_type"] == "FULL" else sides[node["join_type"] == "RIGHT"]
            left, right = _merged(left, name, Field("", name, kept)), _merged(right, name)
        return left if node["join_type"] in ("SEMI", "ANTI") else [*left, *right]

    def _pivot(self, node: Node, outer: _Scope) -> list[Field]:
        scope = outer.within(fields := self._table(node["source"], outer))
        self._use(None, *(column.value for column in fields))
        values = [value for pivot in node["pivots"] for part in _operands(pivot) for value in self._values(part, scope)]
        results = [value for call in node.get("aggregates", ()) for value in self._values(call, scope)]
        used = _either([*values, *results]).made_from
        rest = [column for column in fields if not column.value.made_from or not column.value.made_from <= used]
        if "unpivot_names" in node:
            stacked = self._stack(values)
            return [
                *rest,
                Field("", None, _computed("unknown")),
                *(Field("", name.casefold(), stacked) for name in node["unpivot_names"]),
            ]
        groups = [column for name in node["groups"] for column in _named(fields, name)] if "groups" in node else rest
        self._use("key", *values, *(column.value for column in groups))
        self._use("shown", *results)
        return [*groups, Field("", None, _computed("unknown", *values, *results))]

    # Expressions

    def _values(self, node: Node, scope: _Scope) -> list[Value]:
        return [made.value for made in self._expand(node, scope)]

    def _expand(self, root: Node, scope: _Scope) -> list[Field]:
        """Return the expression's column, or one for each column that a star in it stands for."""
        nodes = [root]
        for node in nodes:  # without recursion, since a chain such as `a + b + …` can be hundreds deep
            nodes += () if node["class"] == "STAR" else _operands(node)
        star = next((node for node in nodes if node["class"] == "STAR"), None)
        own_name = root["column_names"][-1] if "column_names" in root else ""
        made = []
        for column in self._star(star, scope) if star else [Field("", own_name.casefold(), Value())]:
            known: dict[int, Value] = {}
            for node in reversed(nodes):
                known[id(node)] = column.value if node["class"] == "STAR" else self._value(node, known, scope)
            if root is not star:
                self._use(None, column.value)
            name = root["alias"].casefold() if "alias" in root and not star else column.name
            made.append(Field("", name, known[id(root)]))
        return made

    def _star(self, node: Node, scope: _Scope) -> list[Field]:
        fields = scope.levels[0] if scope.levels else []
        if table := node.get("relation_name", "").casefold():
            record = _computed("unknown", self._find([table], scope)) if _named(fields, table) else Value()
            fields = [column for column in fields if column.table == table] or [Field("", None, record)]
        else:
            fields = [column for column in fields if not column.is_merged]
        dropped = [column for name in node.get("exclude_list", ()) for column in _named(fields, name)]
        for name in node.get("qualified_exclude_list", ()):
            dropped += _named(fields, name["column"], name.get("table", ""))
        self.excluded |= _either(column.value for column in dropped).copies
        if node.keys() & {"columns", "exclude_list", "qualified_exclude_list", "replace_list", "rename_list"}:
            self._use(None, *(column.value for column in fields if column not in dropped))
        values = {
            part["key"].casefold(): self._values(part["value"], scope)[0] for part in node.get("replace_list", ())
        }
        names = {part["key"]["column"].casefold(): part["value"].casefold() for part in node.get("rename_list", ())}
        fields = [
            Field("", names.get(column.name, column.name), values.get(column.name, column.value))
            for column in fields
            if column not in dropped
        ]
        if "expr" not in node:
            return fields
        try:
            pattern = re.compile(node["expr"]["literal"]["text"], re.IGNORECASE)
        except (KeyError, re.error):  # a list or a lambda picks the columns
            return [Field("", None, _computed("unknown")), *fields]
        return [column for column in fields if not column.name or pattern.search(column.name)]

    def _find(self, path: Sequence[str], scope: _Scope) -> Value:
        """Resolve a dotted name: a column, with its table before it or its fields after it, or a table's whole row."""
        for fields in scope.levels:
            for index, name in (*list(enumerate(path))[1:], (0, path[0])):
                if found := _named(fields, name, path[index - 1] if index else ""):
                    self._use(None, value := _either(column.value for column in found))
                    return value if index == len(path) - 1 else _computed("unknown", value)
        visible = [column for fields in scope.levels for column in fields]
        row = [column.value for column in visible if column.table == path[0].casefold() and not path[1:]]
        self._use("shown", *row)
        return _computed("unknown", *row, *(column.value for column in visible if not column.name))

    def _value(self, node: Node, known: Mapping[int, Value], scope: _Scope) -> Value:
        """Return the value of one node. `known` has those of the nodes below it, by their ids."""
        operands, kind = [known[id(operand)] for operand in _operands(node)], node["type"]
        if any(part.get("type_name", "").upper() in _DECIMALS for part in descendants(node.get("type_expr", {}))):
            operands[0] = replace(operands[0], has_decimal_cast=True)
        match node["class"]:
            case "CONSTANT":
                literal = node.get("literal", {})
                if literal.get("kind") == "STRING":
                    return replace(_computed("text"), text=literal.get("text", ""))
                return Value() if literal.get("kind") == "NULL_LITERAL" else _computed("not text")
            case "COLUMN_REF":
                return self._find(node["column_names"], scope)
            case "POSITIONAL_REFERENCE":
                fields = scope.levels[0] if scope.levels else []
                self._use(None, *(column.value for column in fields))
                return _either(_at_position(node, fields))
            case "SUBQUERY":
                return self._subquery(node, operands, scope)
            case "FUNCTION" | "WINDOW":
                return _also_from(self._call(node, known, scope), operands)
            case "CASE":
                results = [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
                return _also_from(self._choose([known[id(result)] for result in results], is_case=True), operands)
            case "CAST" if _VALUE_TYPES.search(node["type_expr"]["type_name"]):
                is_date = node["type_expr"]["type_name"].lower() == "date"
                self._use("value", self._text_part(operands[0]) if is_date else operands[0])
                return _computed("not text", *operands)
        if kind == "OPERATOR_COALESCE":
            return self._choose(operands)
        if kind == "ARRAY_EXTRACT" and operands[0].kinds == {"list"}:
            return _also_from(self._function("list_extract", operands), operands)
        if kind == "OPERATOR_UNPACK":
            return operands[0]
        if kind.startswith("COMPARE_"):
            self._compare(kind, operands)
        elif "NULL" not in kind:
            self._use("text", *operands)
        return _computed("unknown", *operands)

    def _subquery(self, node: Node, operands: Sequence[Value], scope: _Scope) -> Value:
        outputs = [output.value for output in self._query(node["subquery"]["node"], scope)]
        if node["subquery_type"].endswith("EXISTS"):  # which looks at no column
            return _computed("not text")
        self._use(None, *outputs)
        if not operands:
            return _either(outputs)
        for pair in zip(operands, outputs, strict=False):
            self._compare(node["comparison_type"], pair)
        return _computed("not text", *operands, *outputs)

    def _call(self, node: Node, known: Mapping[int, Value], scope: _Scope) -> Value:
        name, values = node["function_name"].lower(), [known[id(argument)] for argument in _arguments(node)]
        if (path := node.get("qualified_name", {}).get("path", [])[:-1]) and path[-1] != "main":  # as in s.lower()
            values.insert(0, self._find(path, scope))
        orders = (*node.get("order_bys", {}).get("orders", ()), *node.get("orders", ()), *node.get("arg_orders", ()))
        keys = [known[id(order["expression"])] for order in orders]
        if "order_bys" in node and len(values) < (1 if name == "mode" else 2 * name.startswith("quantile")):
            values, keys = [*keys, *values], []  # WITHIN GROUP
        if name in database.BY_ORDER and re.search("^arg|_by$", name):
            values, keys = values[:1], [*keys, *values[1:2]]
        for key in keys:
            self._sort_by(key)
        if any(node.get(edge, "").endswith("ING_RANGE") and f"{edge}_expr" in node for edge in ("start", "end")):
            self._use("value", *keys)
        self._use("key", *(known[id(key)] for key in node.get("partitions", ())))
        if node.get("distinct") or name == "mode":
            self._use("shown", *values)
        return self._function(name, values) if values else _computed("unknown")

    def _function(self, name: str, values: Sequence[Value]) -> Value:
        if name in ("greatest", "least"):
            return self._extreme(values)
        if name in ("median", "quantile_cont"):
            self._use("value", values[0])
            return _computed("not text", self._extreme([self._text_part(values[0])]))
        if name in database.BY_ORDER and not re.search("^arg|_by$", name):
            return self._extreme(values[:1])
        if name == "if":
            return _also_from(self._choose(values[1:], is_case=True), values)
        if name == "nullif":
            self._compare("EQUAL", values)
            if self._is_not_text(values[-1]) or all(self.type_of(source) == pl.String for source in values[0].copies):
                return values[0]
            return self._choose([self._choose(values)], is_case=True)
        if name in (*database.PICK_A_VALUE, *database.BY_ORDER):
            return self._choose([values[0], *values[2:3]])  # with the default of lag and lead
        if name in ("list", "array_agg", "list_value"):
            return self._listed(values)
        if name in ("unnest", "list_extract") and values[0].kinds == {"list"}:
            return replace(values[0], kinds=frozenset())
        if name == "count":
            return _computed("not text", *values)
        function = database.functions().get(name) or database.Function()
        if name.startswith("enum_"):
            self._use("order", *values)
        if name in _CALENDAR:
            values = [self._text_part(value) for value in values]
        quoted = [index for index, value in enumerate(values) if value.text is not None]
        for index, value in enumerate(values):
            self._use("text" if function.takes_text(index, quoted) else "value", value)
        return _computed("unknown" if function.gives_text else "not text", *values)


def _named(fields: Iterable[Field], name: str, table: str = "") -> list[Field]:
    """Return the fields of that name. One that USING has merged is found only together with its table."""
    return [
        column
        for column in fields
        if column.name == name.casefold() and (column.table == table.casefold() if table else not column.is_merged)
    ]


def _merged(fields: Sequence[Field], name: str, *merged: Field) -> list[Field]:
    found = _named(fields, name)
    return [new for old in fields for new in ([*merged, old._replace(is_merged=True)] if old in found else [old])]


def _at_position(node: Node, fields: Sequence[Field]) -> list[Value]:
    """Return the field that a number such as the 2 of `order by 2` names, or all if their places are not known."""
    literal = node.get("literal", {})
    is_number = literal.get("kind") == "INTEGER" and literal["text"].isdigit()
    position = int(literal["text"]) if is_number else node.get("index", 0)
    is_known = all(column.name is not None for column in fields[:position])
    return [column.value for column in (fields[position - 1 : position] if is_known else fields)] if position else []


def _arguments(call: Node) -> list[Node]:
    return [argument["expression"] for argument in call.get("arguments", ())]


def _operands(node: Node) -> Iterator[Node]:
    """Yield the expressions right below the node, but not those of a subquery."""
    if node.get("class") == "SUBQUERY" and node.get("child", {}).get("function_name") == "row":  # as in (a, b) in (…)
        node = node["child"]
    for part in parts_of({**node, "subquery": None, "type_expr": None}):
        yield from [part] if "class" in part else _operands(part)


def _names(root: Node) -> set[str]:
    return {node["column_names"][-1].casefold() for node in descendants(root) if "column_names" in node}


def _is_aggregate(node: Node) -> bool:
    function = database.functions().get(node.get("function_name", "").lower())
    return node.get("class") == "WINDOW" or bool(function and function.is_aggregate)
