"""A run's files and jobs, laid out in rows. It needs only the run's record: neither its config nor Graphviz."""

from dataclasses import dataclass, field

from toolz import groupby

from pipecfg.views.report.wording import Record

WIDTH, GAP, HEAD, ROW, FILE = 250, 36, 34, 24, 30  # pixels
MAX_JOBS, MAX_STEPS, MAX_FILES = 60, 14, 4  # the last two in a job


@dataclass(eq=False)
class Box:
    record: Record  # of a job or a file
    height: int
    sources: "list[Box]"
    steps: list[Record] = field(default_factory=list)
    more: int = 0  # steps that are not shown
    level: int = 0
    x: float = 0
    y: float = 0


@dataclass
class Picture:
    boxes: list[Box]
    edges: list[str]  # SVG paths
    width: float
    height: float
    more: int  # jobs that are not shown


def picture_of(run: Record) -> Picture:
    boxes = _boxes(run)
    levels = groupby(lambda box: box.level, boxes)
    width, y = max(map(len, levels.values()), default=0) * (WIDTH + GAP) + 3 * GAP, 4
    for _, row in sorted(levels.items()):
        row.sort(key=lambda box: sum(each.x for each in box.sources) / max(len(box.sources), 1))
        left = (width - len(row) * (WIDTH + GAP) + GAP) / 2
        for place, box in enumerate(row):
            box.x, box.y = left + place * (WIDTH + GAP), y
        y += max(box.height for box in row) + GAP
    bottoms = {level: max(box.y + box.height for box in row) for level, row in levels.items()}
    edges = [_edge(source, box, bottoms[source.level]) for box in boxes for source in box.sources]
    return Picture(boxes, edges, width, y - GAP + 4, max(len(run["jobs"]) - MAX_JOBS, 0))


def _boxes(run: Record) -> list[Box]:
    steps, job_of = groupby("job", run["steps"]), {step["index"]: step["job"] for step in run["steps"]}
    files = groupby(lambda file: (job_of.get(file["step"]), file["verb"]), run["files"])
    jobs, places, boxes = dict[str, Box](), dict[str, Box](), list[Box]()
    for job in run["jobs"][:MAX_JOBS]:
        name, own = job["name"], steps[job["name"]]
        shown = [step for place, step in enumerate(own) if place < MAX_STEPS or step["status"] == "failed"]
        more, reads = len(own) - len(shown), files.get((name, "read"), [])[:MAX_FILES]
        known = [places[file["target"]] for file in reads if file["target"] in places]
        earlier = [*known, *(jobs[each] for each in job["after"] if each in jobs)]
        box = jobs[name] = Box(job, HEAD + ROW * (len(shown) + bool(more)) + 6, known, shown, more)
        box.level = max((each.level for each in earlier), default=0) + 1
        boxes.append(box)
        for file in reads:
            if file["target"] not in places:
                places[file["target"]] = place = Box(file, FILE, [], level=box.level - 1)
                box.sources.append(place)
                boxes.append(place)
        for file in files.get((name, "wrote"), [])[:MAX_FILES]:
            places[file["target"]] = place = Box(file, FILE, [box], level=box.level + 1)
            boxes.append(place)
    for box in jobs.values():  # only now, since a flow may lead back
        box.sources += [jobs[each] for each in box.record["after"] if each in jobs]
    return boxes


def _edge(source: Box, target: Box, bottom: float) -> str:
    """`bottom` is that of the source's row."""
    if target.level == source.level + 1:
        x, to_x, middle = source.x + WIDTH / 2, target.x + WIDTH / 2, (bottom + target.y) / 2
        return f"M{x},{source.y + source.height} V{bottom} C{x},{middle} {to_x},{middle - 8} {to_x},{target.y - 6} v5"
    x, y, to_x, to_y = source.x + WIDTH, source.y + 15, target.x + WIDTH, target.y + 15
    side = max(x, to_x) + GAP / 2  # round the boxes between
    return f"M{x},{y} H{side} V{to_y} H{to_x + 1}"
