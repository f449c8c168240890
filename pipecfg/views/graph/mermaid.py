"""A graph as a Mermaid flowchart."""

import re

from pipecfg.views.graph.model import TONES, Edge, Graph, Node, Row

_SHAPES = {"job": '["{}"]', "file": '[/"{}"/]', "url": '>"{}"]', "database": '[("{}")]', "result": '(["{}"])'}
_SHAPES |= {"terminal": '(["{}"])', "resource": '[["{}"]]'}


def mermaid(graph: Graph) -> str:
    used = {node.tone for node in graph.nodes}
    classes = [
        f"classDef {tone}Tone fill:{fill},stroke:{ink},color:#1f2630,text-align:left"
        for tone, (fill, ink) in TONES.items()
        if tone in used
    ]
    return "\n  ".join(["flowchart TD", *map(_node, graph.nodes), *map(_edge, graph.edges), *classes]) + "\n"


def _text(text: str) -> str:
    """Whatever Mermaid, Markdown or HTML might read as markup becomes a character code."""
    return re.sub(r"[^\w ,./=+-]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", text)


def _notes(notes: list[str]) -> list[str]:
    return [f"<i>{_text(note)}</i>" for note in notes]


def _node(node: Node) -> str:
    title = f"<b>{_text(node.title)}</b>" if node.kind == "job" else _text(node.title) or " "
    label = "<br/>".join([title, *_notes(node.notes), *map(_row, node.rows)])
    return f"{node.id}{_SHAPES[node.kind].format(label)}:::{node.tone}Tone"


def _row(row: Row) -> str:
    colour = f" style='color:{TONES[row.tone][1]}'" if row.tone else ""
    details = "<br/>#8195;".join([*map(_text, row.arguments), *_notes(row.notes)])
    return f"<b{colour}>{_text(row.name)}</b> {details}".rstrip()


def _edge(edge: Edge) -> str:
    label = f'|"{_text(edge.label)}"|' if edge.label else ""
    return f"{edge.source.id} {'-.->' if edge.dashed else '==>' if edge.routes else '-->'}{label} {edge.target.id}"
