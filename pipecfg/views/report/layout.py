"""Lay out a run's files and jobs in rows. This needs only the run's record, and no config or Graphviz."""

from dataclasses import dataclass, field

from toolz import groupby

from pipecfg.views.report.formatting import HistoryRecord

WIDTH, GAP, HEADER_HEIGHT, ROW_HEIGHT, FILE_HEIGHT = 250, 36, 34, 24, 30  # pixels
MAX_JOBS, MAX_STEPS, MAX_FILES = 60, 14, 4  # the last two in a job


@dataclass(eq=False)
class Box:
    record: HistoryRecord  # of a job or a file
    height: int
    sources: "list[Box]"
    steps: list[HistoryRecord] = field(default_factory=list)
    hidden: int = 0  # steps that are not shown
    level: int = 0
    x: float = 0
    y: float = 0


@dataclass
class Diagram:
    boxes: list[Box]
    edges: list[str]  # SVG paths
    width: float
    height: float
    hidden: int  # jobs that are not shown


def lay_out(run: HistoryRecord) -> Diagram:
    boxes = _boxes(run)
    levels = groupby(lambda box: box.level, boxes)
    width, y = max(map(len, levels.values()), default=0) * (WIDTH + GAP) + 3 * GAP, 4
    for _, row in sorted(levels.items()):
        row.sort(key=lambda box: sum(each.x for each in box.sources) / max(len(box.sources), 1))
        left = (width - len(row) * (WIDTH + GAP) + GAP) / 2
        for index, box in enumerate(row):
            box.x, box.y = left + index * (WIDTH + GAP), y
        y += max(box.height for box in row) + GAP
    bottoms = {level: max(box.y + box.height for box in row) for level, row in levels.items()}
    edges = [_edge_path(source, box, bottoms[source.level]) for box in boxes for source in box.sources]
    return Diagram(boxes, edges, width, y - GAP + 4, max(len(run["jobs"]) - MAX_JOBS, 0))


def _boxes(run: HistoryRecord) -> list[Box]:
    steps, job_of = groupby("job", run["steps"]), {step["index"]: step["job"] for step in run["steps"]}
    files = groupby(lambda file: (job_of.get(file["step"]), file["verb"]), run["files"])
    jobs, file_boxes, boxes = dict[str, Box](), dict[str, Box](), list[Box]()
    for job in run["jobs"][:MAX_JOBS]:
        name, job_steps = job["name"], steps[job["name"]]
        shown = [step for index, step in enumerate(job_steps) if index < MAX_STEPS or step["status"] == "failed"]
        hidden, reads = len(job_steps) - len(shown), files.get((name, "read"), [])[:MAX_FILES]
        known = [file_boxes[file["target"]] for file in reads if file["target"] in file_boxes]
        earlier = [*known, *(jobs[each] for each in job["after"] if each in jobs)]
        box = jobs[name] = Box(job, HEADER_HEIGHT + ROW_HEIGHT * (len(shown) + bool(hidden)) + 6, known, shown, hidden)
        box.level = max((each.level for each in earlier), default=0) + 1
        boxes.append(box)
        for file in reads:
            if file["target"] not in file_boxes:
                file_boxes[file["target"]] = file_box = Box(file, FILE_HEIGHT, [], level=box.level - 1)
                box.sources.append(file_box)
                boxes.append(file_box)
        for file in files.get((name, "wrote"), [])[:MAX_FILES]:
            file_boxes[file["target"]] = file_box = Box(file, FILE_HEIGHT, [box], level=box.level + 1)
            boxes.append(file_box)
    for box in jobs.values():  # only now, since a flow may lead back
        box.sources += [jobs[each] for each in box.record["after"] if each in jobs]
    return boxes


def _edge_path(source: Box, target: Box, bottom: float) -> str:
    """Return the SVG path between two boxes. `bottom` is the lower edge of the source's row."""
    if target.level == source.level + 1:
        x, to_x, middle = source.x + WIDTH / 2, target.x + WIDTH / 2, (bottom + target.y) / 2
        return f"M{x},{source.y + source.height} V{bottom} C{x},{middle} {to_x},{middle - 8} {to_x},{target.y - 6} v5"
    x, y, to_x, to_y = source.x + WIDTH, source.y + 15, target.x + WIDTH, target.y + 15
    side = max(x, to_x) + GAP / 2  # round the boxes between
    return f"M{x},{y} H{side} V{to_y} H{to_x + 1}"
