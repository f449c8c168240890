"""A graph in Graphviz's language, and drawn by Graphviz."""

import html

from pipecfg.errors import PipelineError
from pipecfg.views.graph.model import TONES, Edge, Graph, Node, Row

_SHAPES = {"file": "note", "url": "tab", "database": "cylinder", "result": "box"}
_SHAPES |= {"terminal": "oval", "resource": "component"}
_GREY = "#5f6875"
_LEFT = 'align="left" balign="left" valign="top"'
_DEFAULTS = [
    'graph [fontname="Helvetica", fontsize=16, labelloc=t, nodesep=0.35, ranksep=0.4, pad=0.2]',
    'node [fontname="Helvetica", fontsize=11, fontcolor="#1f2630"]',
    f'edge [fontname="Helvetica", fontsize=10, color="{_GREY}", arrowsize=0.7]',
]


def dot(graph: Graph) -> str:
    title = [f"label=<<b>{_text(graph.title)}</b><br/> >"] if graph.title else []
    statements = [*_DEFAULTS, *title, *map(_node, graph.nodes), *map(_edge, graph.edges)]
    return "digraph pipeline {\n" + "".join(f"  {each};\n" for each in statements) + "}\n"


def drawn(graph: Graph, format: str) -> bytes:
    """As `svg` or `png`."""
    try:
        from pygraphviz import AGraph  # type: ignore[import-untyped]
    except ImportError:
        message = "drawing needs the extra 'plot': pip install 'path/to/pipecfg[plot]'. Mermaid and DOT work without it"
        raise PipelineError(message) from None
    picture = AGraph(string=dot(graph))
    if format == "png":
        picture.graph_attr["dpi"] = 144
    data: bytes = picture.draw(format=format, prog="dot")
    return data


def _text(*lines: str) -> str:
    # Graphviz expands \N and its like even in HTML labels.
    return "<br/>".join(html.escape(line or " ").replace("\\", "\\\\") for line in lines)


def _noted(first: str, notes: list[str]) -> str:
    small = f'<font color="{_GREY}" point-size="10"><i>{_text(*notes)}</i></font>' if notes else ""
    return "<br/>".join(filter(None, [first, small]))


def _node(node: Node) -> str:
    fill, ink = TONES[node.tone]
    if node.kind != "job":
        style = "filled,rounded,dashed" if node.kind == "result" else "filled"
        looks = f'shape={_SHAPES[node.kind]}, style="{style}", fillcolor="{fill}", color="{ink}", margin="0.15,0.08"'
        return f"{node.id} [{looks}, height=0.35, label=<{_noted(_text(node.title), node.notes)}>]"
    title = _noted(f'<font color="{ink}" point-size="13"><b>{_text(node.title)}</b></font>', node.notes)
    head = f'<tr><td colspan="2" bgcolor="{fill}" cellpadding="6" {_LEFT}>{title}</td></tr>'
    table = f'<table color="{ink}" bgcolor="white" cellborder="0" cellspacing="0" cellpadding="4">'
    return f"{node.id} [shape=plain, label=<{table}{head}{''.join(map(_row, node.rows))}</table>>]"


def _row(row: Row) -> str:
    fill, ink = TONES[row.tone] if row.tone else ("white", TONES["job"][1])
    name = f'<font color="{ink}"><b>{_text(row.name)}</b></font>'
    cells = name, _noted(_text(*row.arguments), row.notes)
    link = f' href="{html.escape(row.link)}"' if row.link else ""
    return "<tr>" + "".join(f'<td bgcolor="{fill}"{link} {_LEFT}>{cell}</td>' for cell in cells) + "</tr>"


def _edge(edge: Edge) -> str:
    label = f", label=< {_text(edge.label)}>" if edge.label else ""
    bold = f', penwidth=1.8, color="{TONES["job"][1]}"' if edge.routes else ""
    return f"{edge.source.id} -> {edge.target.id} [style={'dashed' if edge.dashed else 'solid'}{label}{bold}]"
