"""Render a graph as DOT, and draw it with Graphviz."""

import html

from pipecfg.errors import PipelineError
from pipecfg.views.graph.model import COLOURS, Edge, Graph, Node, StepRow

_SHAPES = {"file": "note", "url": "tab", "database": "cylinder", "result": "box"}
_SHAPES |= {"terminal": "oval", "resource": "component"}
_GREY = "#5f6875"
_LEFT = 'align="left" balign="left" valign="top"'
_DEFAULTS = [
    'graph [fontname="Helvetica", fontsize=16, labelloc=t, nodesep=0.35, ranksep=0.4, pad=0.2]',
    'node [fontname="Helvetica", fontsize=11, fontcolor="#1f2630"]',
    f'edge [fontname="Helvetica", fontsize=10, color="{_GREY}", arrowsize=0.7]',
]


def to_dot(graph: Graph) -> str:
    title = [f"label=<<b>{_escape(graph.title)}</b><br/> >"] if graph.title else []
    statements = [*_DEFAULTS, *title, *map(_node, graph.nodes), *map(_edge, graph.edges)]
    return "digraph pipeline {\n" + "".join(f"  {each};\n" for each in statements) + "}\n"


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


def _escape(*lines: str) -> str:
    # Graphviz expands \N and its like even in HTML labels.
    return "<br/>".join(html.escape(line or " ").replace("\\", "\\\\") for line in lines)


def _with_notes(first: str, notes: list[str]) -> str:
    small = f'<font color="{_GREY}" point-size="10"><i>{_escape(*notes)}</i></font>' if notes else ""
    return "<br/>".join(filter(None, [first, small]))


def _node(node: Node) -> str:
    fill, ink = COLOURS[node.style]
    if node.kind != "job":
        style = "filled,rounded,dashed" if node.kind == "result" else "filled"
        attributes = (
            f'shape={_SHAPES[node.kind]}, style="{style}", fillcolor="{fill}", color="{ink}", margin="0.15,0.08"'
        )
        return f"{node.id} [{attributes}, height=0.35, label=<{_with_notes(_escape(node.title), node.notes)}>]"
    title = _with_notes(f'<font color="{ink}" point-size="13"><b>{_escape(node.title)}</b></font>', node.notes)
    head = f'<tr><td colspan="2" bgcolor="{fill}" cellpadding="6" {_LEFT}>{title}</td></tr>'
    table = f'<table color="{ink}" bgcolor="white" cellborder="0" cellspacing="0" cellpadding="4">'
    return f"{node.id} [shape=plain, label=<{table}{head}{''.join(map(_row, node.rows))}</table>>]"


def _row(row: StepRow) -> str:
    fill, ink = COLOURS[row.style] if row.style else ("white", COLOURS["job"][1])
    name = f'<font color="{ink}"><b>{_escape(row.name)}</b></font>'
    cells = name, _with_notes(_escape(*row.arguments), row.notes)
    link = f' href="{html.escape(row.link)}"' if row.link else ""
    return "<tr>" + "".join(f'<td bgcolor="{fill}"{link} {_LEFT}>{cell}</td>' for cell in cells) + "</tr>"


def _edge(edge: Edge) -> str:
    label = f", label=< {_escape(edge.label)}>" if edge.label else ""
    bold = f', penwidth=1.8, color="{COLOURS["job"][1]}"' if edge.is_flow_path else ""
    return f"{edge.source.id} -> {edge.target.id} [style={'dashed' if edge.dashed else 'solid'}{label}{bold}]"
