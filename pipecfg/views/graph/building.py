"""From a checked pipeline to the model of its picture."""

from collections.abc import Iterable

from pipecfg.check.outline import JobOutline, StepOutline
from pipecfg.spec.model import Config, StepSpec
from pipecfg.spec.templates import Resource
from pipecfg.views.graph.flow import draw_flow
from pipecfg.views.graph.model import Graph, Kind, Node, Row
from pipecfg.views.graph.places import Place, place_of
from pipecfg.views.graph.wording import Mask, entry, one_line, typed, wrapped

MAX_ARGUMENTS = 5


def graph_of(config: Config, jobs: Iterable[JobOutline], mask: Mask) -> Graph:
    builder = _Builder(config, mask)
    for job in jobs:
        builder.job(job)
    draw_flow(builder.graph, config, mask)
    return builder.graph


class _Builder:
    def __init__(self, config: Config, mask: Mask) -> None:
        self.config, self.folder, self.mask = config, config.folder, mask
        self.resources: dict[str, Node] = {}
        self.graph = Graph(" ".join(wrapped(config.name or "", mask)))
        self.results: dict[str, Node] = {}
        self.places: dict[Place, Node] = {}  # each as the latest write left it

    def job(self, job: JobOutline) -> None:
        graph, name = self.graph, job.job.name
        node = graph.jobs[name] = graph.add("job", "job", self.title(name), self.notes(job.job))
        for stored in job.stores:
            self.results[stored] = node if stored == name else graph.add("result", "result", self.title(stored))
            if stored != name:
                graph.connect(node, self.results[stored])
        for step in job.steps:
            self.step(step, node)
        # What is left: a glob that takes in an output, or a function that may look at a file or at the store.
        sources = {edge.source for edge in graph.edges if edge.target is node}
        sources |= {edge.source for edge in graph.edges if edge.target in sources and edge.target.kind != "job"}
        for other, earlier in () if self.config.flow else graph.jobs.items():  # a flow shows the order itself
            if other in job.uses | job.follows and earlier is not node and earlier not in sources:
                graph.connect(earlier, node, dashed=True)

    def step(self, outline: StepOutline, job: Node) -> None:
        assert outline.strategy
        step, traits = outline.step, outline.strategy.traits
        for name in sorted(outline.uses):
            if self.results[name] is not job:
                self.graph.connect(self.results[name], job)
        if read := place_of(outline, traits.reads, self.folder, self.mask):
            self.graph.connect(self.places.get(read) or self.place(read, "input"), job)
        if written := place_of(outline, traits.writes, self.folder, self.mask):
            known = self.places.get(written)
            is_unread = known and not any(edge.source is known for edge in self.graph.edges)
            self.graph.connect(job, known if known and is_unread else self.place(written, "output"))
        for each in () if read or written else step.placeholders():
            if isinstance(each, Resource):
                self.graph.connect(job, self.resource(each.path), dashed=True)
        row = Row(step, self.title(step.name), self.arguments(step), self.notes(step))
        if not outline.strategy.standard:
            row.name, row.tone = f"ƒ {row.name}", "own"
        job.rows.append(row)

    def resource(self, name: str) -> Node:
        if name not in self.resources:
            spec = self.config.resources.get(name)
            kind: Kind = "database" if spec and spec.name == "database" else "resource"
            self.resources[name] = self.graph.add(kind, "result", self.title(name), [spec.name] if spec else [])
        return self.resources[name]

    def place(self, place: Place, tone: str) -> Node:
        title, *rest = wrapped(place.name, self.mask, 3) or [""]
        self.places[place] = self.graph.add(place.kind, tone, title, rest + wrapped(place.within, self.mask))
        return self.places[place]

    def title(self, name: str) -> str:
        return one_line(self.mask(name))

    def arguments(self, step: StepSpec) -> list[str]:
        # A database has its own node, which leaves out whatever its URL may hide.
        texts = [entry(key, value) for key, value in step.arguments.items() if key != "database"]
        texts = texts if step.shorthand is None else [typed(step.shorthand), *texts]
        if len(texts) > MAX_ARGUMENTS:
            texts[MAX_ARGUMENTS - 1 :] = [f"and {len(texts) - MAX_ARGUMENTS + 1} more"]
        if len(together := wrapped(", ".join(texts), self.mask)) == 1:
            return together
        return [line for text in texts for line in wrapped(text, self.mask)]

    def notes(self, step: StepSpec) -> list[str]:
        options = ", ".join(entry(key, value) for key, value in step.options.items() if key != "description")
        return wrapped(typed(step.options.get("description") or ""), self.mask, 3) + wrapped(options, self.mask)
