"""What a picture shows, in no particular format. Each text is one printable line, with secrets masked."""

from dataclasses import dataclass, field
from typing import Literal

from pipecfg.spec.model import StepSpec

Kind = Literal["job", "file", "url", "database", "result", "terminal", "resource"]

# A background, and the colour of lines and text on it.
TONES = {
    "job": ("#e8eef7", "#2f4a73"),
    "input": ("#e9f5ec", "#2c6a41"),
    "output": ("#fdf1de", "#8a5712"),
    "result": ("#f3f4f6", "#525a66"),
    "success": ("#dff2e4", "#1f6b3a"),
    "failure": ("#fce8e6", "#a3281e"),
    "own": ("#f4edfc", "#6639a6"),
}


@dataclass
class Row:
    """A step of a job."""

    step: StepSpec
    name: str
    arguments: list[str]
    notes: list[str]  # its description and options
    tone: str | None = None
    link: str = ""  # in SVG


@dataclass(eq=False)
class Node:
    id: str  # safe in every format
    kind: Kind
    tone: str
    title: str
    notes: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)


@dataclass(frozen=True)
class Edge:
    source: Node
    target: Node
    label: str = ""
    dashed: bool = False
    routes: bool = False  # it is a path of the flow


@dataclass
class Graph:
    title: str = ""
    nodes: list[Node] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    jobs: dict[str, Node] = field(default_factory=dict)

    def add(self, kind: Kind, tone: str, title: str, notes: list[str] | None = None) -> Node:
        self.nodes.append(node := Node(f"n{len(self.nodes)}", kind, tone, title, notes or []))
        return node

    def connect(
        self, source: Node, target: Node, label: str = "", *, dashed: bool = False, routes: bool = False
    ) -> None:
        if (edge := Edge(source, target, label, dashed, routes)) not in self.edges:
            self.edges.append(edge)
