"""Finds by their names which columns a query uses, how it uses them, and what each of its own is made from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pipecfg.engines.duckdb import catalogue
from pipecfg.sql.fallback.syntax import Node, ParsedQuery, descendants, parts_of

_INEQUALITIES = ("LESSTHAN", "GREATERTHAN", "BETWEEN")
_CONDITIONS = ("where_clause", "condition", "having", "qualify")
_KEYS = ("group_expressions", "partitions", "distinct_on_targets")


class Output(NamedTuple):
    """An item of a SELECT. In a set operation, it has an expression from each side."""

    name: str
    expressions: list[Node]


def _name(node: Node) -> str:
    return str(node["column_names"][-1]).casefold() if node.get("class") == "COLUMN_REF" else ""


def _outputs(query: Node) -> list[Output]:
    if "select_list" in query:
        return [Output(item.get("alias", "").casefold() or _name(item), [item]) for item in query["select_list"]]
    sides = [_outputs(side) for side in query.get("children") or (query.get("left"), query.get("right")) if side]
    if len({len(side) for side in sides}) > 1 or query.get("setop_type") == "UNION_BY_NAME":
        return [output for side in sides for output in side]
    return [
        Output(row[0].name, [each for item in row for each in item.expressions]) for row in zip(*sides, strict=True)
    ]


class ColumnUses:
    """Names are in lower case, and stand for every column so called in any of the query's tables."""

    def __init__(self, query: ParsedQuery) -> None:
        self._query, self._top = query, _outputs(query.root)
        self._definitions: dict[str, list[Node]] = defaultdict(list)
        self.named: set[str] = set()
        self.takes_all = False  # whether it has `*`, or another way to use columns without naming them
        relations = set()
        for node in query.nodes():
            self.named |= {name.casefold() for key in ("column_names", "using_columns") for name in node.get(key, ())}
            self.takes_all |= node.get("class") in ("STAR", "POSITIONAL_REFERENCE") or node.get("ref_type") == "NATURAL"
            if node.get("type") == "BASE_TABLE":
                self.takes_all |= "column_name_alias" in node
                relations.add(str(node.get("alias", node["table_name"])).casefold())
            self.takes_all |= node.get("type") == "PIVOT"
            self._add_definitions(node)
        self.takes_all |= any(_name(node) in relations for node in query.nodes())  # a whole row as a record

    def _add_definitions(self, node: Node) -> None:
        inner = node.get("query_node") or node.get("subquery", {}).get("node") or node
        names = [name.casefold() for name in node.get("aliases") or node.get("column_name_alias") or ()]
        outputs = _outputs(inner) if str(inner.get("type")).endswith("_NODE") else []
        for index, output in enumerate(outputs):
            self._definitions[names[index] if index < len(names) else output.name] += output.expressions
        for name in names[len(outputs) :]:
            self._definitions[name].append(inner)

    @property
    def has_star(self) -> bool:
        return any(each.get("class") == "STAR" for output in self._top for each in output.expressions)

    def expressions_of(self, index: int, name: str, count: int) -> list[Node]:
        """Return the expressions of the query's column at `index`, of `count` in all."""
        if not self.has_star and len(self._top) == count:
            return self._top[index].expressions
        return [{"class": "COLUMN_REF", "column_names": [name]}]

    def made_from(self, expressions: Iterable[Node]) -> set[str]:
        """Return the names that the expressions use, also through aliases."""
        found: set[str] = set()
        waiting = list(expressions)
        while waiting:
            names = {name.casefold() for node in descendants(waiting.pop()) for name in node.get("column_names", ())}
            waiting += (each for name in names - found for each in self._definitions.get(name, ()))
            found |= names
        return found

    def selectors(self) -> set[str]:
        """Return the names by which the query filters, joins or groups rows."""
        clauses = [node[key] for node in self._query.nodes() for key in _CONDITIONS if key in node]
        return self.made_from(clauses) | self.used_as("key")

    def copied_from(self, expressions: Iterable[Node], *, only: bool = False) -> set[str]:
        """Return the names whose values the expressions hand on unchanged. With `only`, none if they also compute."""
        found: set[str] = set()
        waiting = list(expressions)
        while waiting:
            node = waiting.pop()
            if name := _name(node):
                waiting += () if name in found else self._definitions.get(name, ())
                found.add(name)
            elif node.get("class") == "CASE":
                waiting += [node.get("else_expr", {}), *(check["then_expr"] for check in node["case_checks"])]
            elif node.get("type") == "OPERATOR_COALESCE":
                waiting += node["children"]
            elif node.get("function_name", "").lower() in catalogue.PICK_A_VALUE:
                waiting += _arguments(node)[:1]
            elif only and node.get("literal", {}).get("kind") != "NULL_LITERAL":
                return set()
        return found

    def shown(self, names: Iterable[str]) -> set[str]:
        """Return the names whose values are in the result as they are. `names` are those that `*` stands for."""
        shown = self.copied_from(each for output in self._top for each in output.expressions)
        if not self.has_star:
            return shown
        inner = (
            node["select_list"]
            for node in self._query.nodes()
            if node is not self._query.root and "select_list" in node
        )
        items = [item for items in inner for item in items]
        is_direct = not items or any(item.get("class") == "STAR" for item in items)
        return shown | self.copied_from(items) | (set(names) if is_direct else set())

    def used_as(self, use: str) -> set[str]:
        """Return the names that the query uses as a `key`, for an `order`, as `text` or as a `value`.

        Those with a `bound` are compared by order with text in quotes.
        """
        found = (each for node in self._query.nodes() for kind, nodes in _uses(node) if kind == use for each in nodes)
        return self.copied_from(found)


def _arguments(call: Node) -> list[Node]:
    return [argument["expression"] for argument in call.get("arguments", ())]


def _uses(node: Node) -> Iterator[tuple[str, list[Node]]]:
    """Yield how the node uses those right below it."""
    kind, name = str(node.get("type")), node.get("function_name", "").lower()
    yield "key", [each for key in _KEYS for each in node.get(key, ())]
    yield "key", [{"class": "COLUMN_REF", "column_names": [each]} for each in node.get("using_columns", ())]
    for holder in (node, *node.get("modifiers", ())):
        for key in (each["expression"] for each in holder.get("orders", ())):
            items, position = _outputs(node), key.get("literal", {}).get("text", "")
            if key.get("class") == "STAR" or position.isdigit():
                chosen = items[int(position) - 1 : int(position)] if position else items
                yield "order", [each for item in chosen for each in item.expressions]
            yield "order", [key]
    if kind.startswith("COMPARE_"):
        operands = list(parts_of(node))
        has_number = any(each.get("literal", {}).get("kind") in ("INTEGER", "NUMERIC") for each in operands)
        is_order = any(word in kind for word in _INEQUALITIES)
        yield "value" if has_number else "order" if is_order else "key", operands
        if is_order and any(each.get("literal", {}).get("kind") == "STRING" for each in operands):
            yield "bound", operands
    elif node.get("class") == "CAST":
        yield "text" if node.get("type_expr", {}).get("type_name") == "VARCHAR" else "value", [node["child"]]
    elif name in catalogue.BY_ORDER:
        yield "order", _arguments(node)[int(name.startswith("arg") or name.endswith("_by")) :]
    elif name in catalogue.functions() and name not in (*catalogue.PICK_A_VALUE, "count"):
        yield "text" if catalogue.functions()[name].takes_text else "value", _arguments(node)
