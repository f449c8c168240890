"""The paths of a flow and its ends, and what leads to `finally`."""

from pipecfg.spec.flow import FAILURE, SUCCESS, Path
from pipecfg.spec.model import Config
from pipecfg.views.graph.model import Graph, Node
from pipecfg.views.graph.wording import Mask, typed, wrapped

_ENDS = {SUCCESS: "success", FAILURE: "failure"}


def draw_flow(graph: Graph, config: Config, mask: Mask) -> None:
    ends: dict[str, Node] = {}
    if flow := config.flow:
        graph.connect(graph.add("terminal", "job", "start"), graph.jobs[flow.start_at], routes=True)
        ends = {
            end: graph.add("terminal", tone, tone) for end, tone in _ENDS.items() if end in {p.end for p in flow.paths}
        }
        nodes = graph.jobs | ends
        for path in flow.paths:
            label = " ".join(wrapped(_condition(path, flow.leaving(path.start)), mask))
            graph.connect(nodes[path.start], nodes[path.end], label, routes=True)
    if config.finally_ and (last := graph.jobs.get(config.finally_.name)):
        for node in ends.values() or [graph.jobs[config.jobs[-1].name]]:
            graph.connect(node, last, "whatever happened", dashed=True)


def _condition(path: Path, siblings: list[Path]) -> str:
    match path.type:
        case "on_failure":
            return "on failure"
        case "output_equals":
            return f"{path.field or 'output'} = {typed(path.value)}"
        case "expression":
            text = typed(path.value)
            return text[2:-1] if text.startswith("${") and text.count("${") == 1 and text.endswith("}") else text
    above = siblings[: siblings.index(path)]
    return "otherwise" if any(each.type in ("output_equals", "expression") for each in above) else ""
