"""Render a graph as a Mermaid flowchart."""

import re

from pipecfg.views.graph.model import COLOURS, Edge, Graph, Node, StepRow

_SHAPES = {"job": '["{}"]', "file": '[/"{}"/]', "url": '>"{}"]', "database": '[("{}")]', "result": '(["{}"])'}
_SHAPES |= {"terminal": '(["{}"])', "resource": '[["{}"]]'}


def to_mermaid(graph: Graph) -> str:
    used = {node.style for node in graph.nodes}
    classes = [
        f"classDef {style}Tone fill:{fill},stroke:{ink},color:#1f2630,text-align:left"
        for style, (fill, ink) in COLOURS.items()
        if style in used
    ]
    return "\n  ".join(["flowchart TD", *map(_node, graph.nodes), *map(_edge, graph.edges), *classes]) + "\n"


def _escape(text: str) -> str:
    """Replace whatever Mermaid, Markdown or HTML might read as markup with a character code."""
    return re.sub(r"[^\w ,./=+-]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", text)


def _notes(notes: list[str]) -> list[str]:
    return [f"<i>{_escape(note)}</i>" for note in notes]


def _node(node: Node) -> str:
    title = f"<b>{_escape(node.title)}</b>" if node.kind == "job" else _escape(node.title) or " "
    label = "<br/>".join([title, *_notes(node.notes), *map(_row, node.rows)])
    return f"{node.id}{_SHAPES[node.kind].format(label)}:::{node.style}Tone"


def _row(row: StepRow) -> str:
    colour = f" style='color:{COLOURS[row.style][1]}'" if row.style else ""
    details = "<br/>#8195;".join([*map(_escape, row.arguments), *_notes(row.notes)])
    return f"<b{colour}>{_escape(row.name)}</b> {details}".rstrip()


def _edge(edge: Edge) -> str:
    label = f'|"{_escape(edge.label)}"|' if edge.label else ""
    return (
        f"{edge.source.id} {'-.->' if edge.dashed else '==>' if edge.is_flow_path else '-->'}{label} {edge.target.id}"
    )
