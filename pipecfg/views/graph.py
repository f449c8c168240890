"""The graph of a checked pipeline, and its pictures as DOT, Mermaid and Graphviz images."""

import html
import re
from dataclasses import dataclass, field
from typing import Literal

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline
from pipecfg.errors import PipelineError
from pipecfg.spec.flow import FAILURE, SUCCESS, FlowPath
from pipecfg.spec.model import Config, StepSpec
from pipecfg.spec.templates import ResourceReference
from pipecfg.storage.locations import Location, is_url, public_url
from pipecfg.views.labels import Mask, as_written, format_entry, one_line, wrap_label

NodeKind = Literal["job", "file", "url", "database", "result", "terminal", "resource"]

# For each style: the background, and the colour of lines and text on it.
COLOURS = {
    "job": ("#e8eef7", "#2f4a73"),
    "input": ("#e9f5ec", "#2c6a41"),
    "output": ("#fdf1de", "#8a5712"),
    "result": ("#f3f4f6", "#525a66"),
    "success": ("#dff2e4", "#1f6b3a"),
    "failure": ("#fce8e6", "#a3281e"),
    "own": ("#f4edfc", "#6639a6"),
}


@dataclass
class StepRow:
    """A step in its job's node."""

    step: StepSpec
    name: str
    arguments: list[str]
    notes: list[str]  # its description and options
    style: str | None = None
    link: str = ""  # in SVG


@dataclass(eq=False)
class Node:
    id: str  # safe in every format
    kind: NodeKind
    style: str
    title: str
    notes: list[str] = field(default_factory=list)
    rows: list[StepRow] = field(default_factory=list)


@dataclass(frozen=True)
class Edge:
    source: Node
    target: Node
    label: str = ""
    dashed: bool = False
    is_flow_path: bool = False


@dataclass
class Graph:
    title: str = ""
    nodes: list[Node] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    jobs: dict[str, Node] = field(default_factory=dict)

    def add(self, kind: NodeKind, style: str, title: str, notes: list[str] | None = None) -> Node:
        self.nodes.append(node := Node(f"n{len(self.nodes)}", kind, style, title, notes or []))
        return node

    def connect(
        self, source: Node, target: Node, label: str = "", *, dashed: bool = False, is_flow_path: bool = False
    ) -> None:
        if (edge := Edge(source, target, label, dashed, is_flow_path)) not in self.edges:
            self.edges.append(edge)


@dataclass(frozen=True)
class Dataset:
    """Two are equal if they stand for the same data."""

    kind: NodeKind
    identity: tuple[str, ...] = field(repr=False)  # may hold a secret
    name: str = field(compare=False)
    database: str = field(default="", compare=False)  # of a table


def datasets_of(step: BoundStep, mask: Mask, *, written: bool) -> list[Dataset]:
    """Return what the step reads, or writes: for each item of a loop, and each table of its SQL or behind a view."""
    places = step.touched or step.locations
    return list(dict.fromkeys(_dataset(step, place, mask) for place in places if place.writes == written))


def _dataset(step: BoundStep, location: Location, mask: Mask) -> Dataset:
    """A location that only the run can tell is named by its template."""
    assert step.binding
    arguments, is_known = step.binding.arguments, location.known
    text = location.text if is_known else as_written(arguments[location.argument])
    identity = location.identity if is_known else text
    if location.kind != "database":
        return Dataset("url" if is_url(text) else "file", (identity,), public_url(mask(text)))
    parameter = step.strategy.locations[location.argument].table
    table = location.table or as_written(arguments.get(parameter) or "")
    database = Location(mask(text), location.folder, kind="database").database
    name = mask(table or ("any table" if location.writes else "a query"))
    return Dataset("database", (identity, table.casefold()), name, database)


MAX_ARGUMENTS = 5
_END_STYLES = {SUCCESS: "success", FAILURE: "failure"}


def build_graph(pipeline: CompiledPipeline, mask: Mask) -> Graph:
    config = pipeline.config
    builder = _GraphBuilder(config, mask)
    for job in pipeline.all_jobs:
        builder.add_job(job)
    _add_flow(builder.graph, config, mask)
    return builder.graph


class _GraphBuilder:
    def __init__(self, config: Config, mask: Mask) -> None:
        self.config, self.mask = config, mask
        self.resources: dict[str, Node] = {}
        self.graph = Graph(" ".join(wrap_label(config.name or "", mask)))
        self.results: dict[str, Node] = {}
        self.datasets: dict[Dataset, Node] = {}  # each as the latest write left it

    def add_job(self, job: BoundJob) -> None:
        graph, name = self.graph, job.name
        node = graph.jobs[name] = graph.add("job", "job", self.title(name), self.notes(job.spec))
        for stored in job.stores:
            self.results[stored] = node if stored == name else graph.add("result", "result", self.title(stored))
            if stored != name:
                graph.connect(node, self.results[stored])
        for step in job.steps:
            self.add_step(step, node)
        # What is left: `needs`, and a glob or a query that takes in an output.
        sources = {edge.source for edge in graph.edges if edge.target is node}
        sources |= {edge.source for edge in graph.edges if edge.target in sources and edge.target.kind != "job"}
        for other, earlier in () if self.config.flow else graph.jobs.items():  # a flow shows the order itself
            if other in job.depends_on and earlier is not node and earlier not in sources:
                graph.connect(earlier, node, dashed=True)

    def add_step(self, bound: BoundStep, job: Node) -> None:
        step = bound.spec
        for name in sorted(bound.results):
            if self.results[name] is not job:
                self.graph.connect(self.results[name], job)
        for read in datasets_of(bound, self.mask, written=False):
            self.graph.connect(self.datasets.get(read) or self.add_dataset(read, "input"), job)
        for written in datasets_of(bound, self.mask, written=True):
            known = self.datasets.get(written)
            is_unread = known and not any(edge.source is known for edge in self.graph.edges)
            self.graph.connect(job, known if known and is_unread else self.add_dataset(written, "output"))
        for placeholder in () if bound.locations else step.placeholders():
            if isinstance(placeholder, ResourceReference):
                self.graph.connect(job, self.resource_node(placeholder.path), dashed=True)
        row = StepRow(step, self.title(step.name), self.arguments(step), self.notes(step))
        if not bound.strategy.traits.declared:
            row.name, row.style = f"ƒ {row.name}", "own"
        job.rows.append(row)

    def resource_node(self, name: str) -> Node:
        if name not in self.resources:
            spec = self.config.resources.get(name)
            kind: NodeKind = "database" if spec and spec.name == "database" else "resource"
            self.resources[name] = self.graph.add(kind, "result", self.title(name), [spec.name] if spec else [])
        return self.resources[name]

    def add_dataset(self, dataset: Dataset, style: str) -> Node:
        title, *rest = wrap_label(dataset.name, self.mask, 3) or [""]
        self.datasets[dataset] = self.graph.add(
            dataset.kind, style, title, rest + wrap_label(dataset.database, self.mask)
        )
        return self.datasets[dataset]

    def title(self, name: str) -> str:
        return one_line(self.mask(name))

    def arguments(self, step: StepSpec) -> list[str]:
        # A database has its own node, which leaves out whatever its URL may hide.
        texts = [format_entry(key, value) for key, value in step.arguments.items() if key != "database"]
        texts = texts if step.shorthand is None else [as_written(step.shorthand), *texts]
        if len(texts) > MAX_ARGUMENTS:
            texts[MAX_ARGUMENTS - 1 :] = [f"and {len(texts) - MAX_ARGUMENTS + 1} more"]
        if len(together := wrap_label(", ".join(texts), self.mask)) == 1:
            return together
        return [line for text in texts for line in wrap_label(text, self.mask)]

    def notes(self, step: StepSpec) -> list[str]:
        options = ", ".join(format_entry(key, value) for key, value in step.options.items() if key != "description")
        return wrap_label(as_written(step.options.get("description") or ""), self.mask, 3) + wrap_label(
            options, self.mask
        )


def _add_flow(graph: Graph, config: Config, mask: Mask) -> None:
    """Add the paths and the ends of the flow, and the edges that lead to `finally`."""
    ends: dict[str, Node] = {}
    if flow := config.flow:
        graph.connect(graph.add("terminal", "job", "start"), graph.jobs[flow.start_at], is_flow_path=True)
        ends = {
            end: graph.add("terminal", style, style)
            for end, style in _END_STYLES.items()
            if end in {p.end for p in flow.paths}
        }
        nodes = graph.jobs | ends
        for path in flow.paths:
            label = " ".join(wrap_label(_condition_label(path, flow.paths_from(path.start)), mask))
            graph.connect(nodes[path.start], nodes[path.end], label, is_flow_path=True)
    if config.finally_ and (last := graph.jobs.get(config.finally_.name)):
        for node in ends.values() or [graph.jobs[config.jobs[-1].name]]:
            graph.connect(node, last, "whatever happened", dashed=True)


def _condition_label(path: FlowPath, siblings: list[FlowPath]) -> str:
    match path.type:
        case "on_failure":
            return "on failure"
        case "output_equals":
            return f"{path.field or 'output'} = {as_written(path.value)}"
        case "expression":
            text = as_written(path.value)
            return text[2:-1] if text.startswith("${") and text.count("${") == 1 and text.endswith("}") else text
    earlier = siblings[: siblings.index(path)]
    return "otherwise" if any(condition.type in ("output_equals", "expression") for condition in earlier) else ""


_DOT_SHAPES = {"file": "note", "url": "tab", "database": "cylinder", "result": "box"}
_DOT_SHAPES |= {"terminal": "oval", "resource": "component"}
_GREY = "#5f6875"
_LEFT = 'align="left" balign="left" valign="top"'
_DEFAULTS = [
    'graph [fontname="Helvetica", fontsize=16, labelloc=t, nodesep=0.35, ranksep=0.4, pad=0.2]',
    'node [fontname="Helvetica", fontsize=11, fontcolor="#1f2630"]',
    f'edge [fontname="Helvetica", fontsize=10, color="{_GREY}", arrowsize=0.7]',
]


def to_dot(graph: Graph) -> str:
    title = [f"label=<<b>{_dot_escape(graph.title)}</b><br/> >"] if graph.title else []
    statements = [*_DEFAULTS, *title, *map(_dot_node, graph.nodes), *map(_dot_edge, graph.edges)]
    return "digraph pipeline {\n" + "".join(f"  {statement};\n" for statement in statements) + "}\n"


def draw(graph: Graph, format: str) -> bytes:
    """Return the graph as an image in the format `svg` or `png`."""
    try:
        from pygraphviz import AGraph  # type: ignore[import-untyped]
    except ImportError:
        message = "drawing needs the extra 'plot': pip install 'path/to/pipecfg[plot]'. Mermaid and DOT work without it"
        raise PipelineError(message) from None
    graphviz = AGraph(string=to_dot(graph))
    if format == "png":
        graphviz.graph_attr["dpi"] = 144
    data: bytes = graphviz.draw(format=format, prog="dot")
    return data


def _dot_escape(*lines: str) -> str:
    # Graphviz expands \N and its like even in HTML labels.
    return "<br/>".join(html.escape(line or " ").replace("\\", "\\\\") for line in lines)


def _with_notes(first: str, notes: list[str]) -> str:
    small = f'<font color="{_GREY}" point-size="10"><i>{_dot_escape(*notes)}</i></font>' if notes else ""
    return "<br/>".join(filter(None, [first, small]))


def _dot_node(node: Node) -> str:
    fill, ink = COLOURS[node.style]
    if node.kind != "job":
        style = "filled,rounded,dashed" if node.kind == "result" else "filled"
        attributes = (
            f'shape={_DOT_SHAPES[node.kind]}, style="{style}", fillcolor="{fill}", color="{ink}", margin="0.15,0.08"'
        )
        return f"{node.id} [{attributes}, height=0.35, label=<{_with_notes(_dot_escape(node.title), node.notes)}>]"
    title = _with_notes(f'<font color="{ink}" point-size="13"><b>{_dot_escape(node.title)}</b></font>', node.notes)
    head = f'<tr><td colspan="2" bgcolor="{fill}" cellpadding="6" {_LEFT}>{title}</td></tr>'
    table = f'<table color="{ink}" bgcolor="white" cellborder="0" cellspacing="0" cellpadding="4">'
    return f"{node.id} [shape=plain, label=<{table}{head}{''.join(map(_dot_row, node.rows))}</table>>]"


def _dot_row(row: StepRow) -> str:
    fill, ink = COLOURS[row.style] if row.style else ("white", COLOURS["job"][1])
    name = f'<font color="{ink}"><b>{_dot_escape(row.name)}</b></font>'
    cells = name, _with_notes(_dot_escape(*row.arguments), row.notes)
    link = f' href="{html.escape(row.link)}"' if row.link else ""
    return "<tr>" + "".join(f'<td bgcolor="{fill}"{link} {_LEFT}>{cell}</td>' for cell in cells) + "</tr>"


def _dot_edge(edge: Edge) -> str:
    label = f", label=< {_dot_escape(edge.label)}>" if edge.label else ""
    bold = f', penwidth=1.8, color="{COLOURS["job"][1]}"' if edge.is_flow_path else ""
    return f"{edge.source.id} -> {edge.target.id} [style={'dashed' if edge.dashed else 'solid'}{label}{bold}]"


_MERMAID_SHAPES = {"job": '["{}"]', "file": '[/"{}"/]', "url": '>"{}"]', "database": '[("{}")]', "result": '(["{}"])'}
_MERMAID_SHAPES |= {"terminal": '(["{}"])', "resource": '[["{}"]]'}


def to_mermaid(graph: Graph) -> str:
    used = {node.style for node in graph.nodes}
    classes = [
        f"classDef {style}Tone fill:{fill},stroke:{ink},color:#1f2630,text-align:left"
        for style, (fill, ink) in COLOURS.items()
        if style in used
    ]
    return (
        "\n  ".join(["flowchart TD", *map(_mermaid_node, graph.nodes), *map(_mermaid_edge, graph.edges), *classes])
        + "\n"
    )


def _mermaid_escape(text: str) -> str:
    """Replace whatever Mermaid, Markdown or HTML might read as markup with a character code."""
    return re.sub(r"[^\w ,./=+-]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", text)


def _notes(notes: list[str]) -> list[str]:
    return [f"<i>{_mermaid_escape(note)}</i>" for note in notes]


def _mermaid_node(node: Node) -> str:
    title = f"<b>{_mermaid_escape(node.title)}</b>" if node.kind == "job" else _mermaid_escape(node.title) or " "
    label = "<br/>".join([title, *_notes(node.notes), *map(_mermaid_row, node.rows)])
    return f"{node.id}{_MERMAID_SHAPES[node.kind].format(label)}:::{node.style}Tone"


def _mermaid_row(row: StepRow) -> str:
    colour = f" style='color:{COLOURS[row.style][1]}'" if row.style else ""
    details = "<br/>#8195;".join([*map(_mermaid_escape, row.arguments), *_notes(row.notes)])
    return f"<b{colour}>{_mermaid_escape(row.name)}</b> {details}".rstrip()


def _mermaid_edge(edge: Edge) -> str:
    label = f'|"{_mermaid_escape(edge.label)}"|' if edge.label else ""
    return (
        f"{edge.source.id} {'-.->' if edge.dashed else '==>' if edge.is_flow_path else '-->'}{label} {edge.target.id}"
    )
