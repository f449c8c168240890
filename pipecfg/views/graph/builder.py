"""Build the graph of a checked pipeline."""

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline
from pipecfg.spec.flow import FAILURE, SUCCESS, FlowPath
from pipecfg.spec.model import Config, StepSpec
from pipecfg.spec.templates import ResourceReference
from pipecfg.views.datasets import Dataset, datasets_of
from pipecfg.views.graph.model import Graph, Node, NodeKind, StepRow
from pipecfg.views.labels import Mask, as_written, format_entry, one_line, wrap_label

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
        for each in () if bound.locations else step.placeholders():
            if isinstance(each, ResourceReference):
                self.graph.connect(job, self.resource_node(each.path), dashed=True)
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
    return "otherwise" if any(each.type in ("output_equals", "expression") for each in earlier) else ""
