"""A pipeline's graph, independent of any format. Each text is one printable line, with secrets masked."""

from dataclasses import dataclass, field
from typing import Literal

from pipecfg.spec.model import StepSpec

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
