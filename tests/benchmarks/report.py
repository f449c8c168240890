"""The table of figures: each contestant's own, and the first one's as a multiple of them."""

from collections import namedtuple
from statistics import median

Run = namedtuple("Run", "time cpu memory")
HEADER = [
    "workload",
    "contestant",
    "time s",
    "CPU s",
    "peak MB",
    "time ratio",
    "CPU ratio",
    "memory ratio",
    "must reach",
    "aim",
]
FIGURES = range(2, 8)


def summary(runs):
    times, cpus, memories = zip(*runs, strict=True)
    return Run(median(times), median(cpus), max(memories))


def verdict(limits, ratios, allowance=0):
    parts = []
    for measure, limit in limits.items():
        extra = allowance if measure == "time" else 0
        met = getattr(ratios, measure) <= limit + extra
        parts.append(f"{measure} {limit:.3g}{f' + {extra:.2f}' if extra else ''} {'met' if met else 'MISSED'}")
    return ", ".join(parts)


def rows(workload, subject, contestants, runs):
    figures = {name: summary(each) for name, each in runs.items()}
    for contestant in contestants:
        name, own = contestant.name, figures[contestant.name]
        row = [workload, name, f"{own.time:.3f}", f"{own.cpu:.2f}", f"{own.memory:,.0f}"]
        if contestant.budget:
            ratios = Run(0, 0, own.memory / contestant.budget)
            verdicts = verdict(contestant.must, ratios), verdict(contestant.aim, ratios)
            yield [*row, "", "", f"{ratios.memory:.2f} of the budget", *verdicts]
            continue
        if name == subject or subject not in figures or name.endswith("-start-up"):
            yield row + [""] * 5
            continue
        ratios = Run(*(ours / theirs for ours, theirs in zip(figures[subject], own, strict=True)))
        allowance = 0
        if contestant.plus_start_up:
            allowance = max(0, figures[f"{subject}-start-up"].time - figures[f"{name}-start-up"].time) / own.time
        verdicts = verdict(contestant.must, ratios, allowance), verdict(contestant.aim, ratios)
        yield [*row, *(f"{ratio:.2f}" for ratio in ratios), *verdicts]


def print_summary(runs_by_title):
    """Print the Markdown table of docs/reference/performance.md."""
    print("| Work | Seconds | Time ÷ Polars | Time ÷ DuckDB | Memory ÷ Polars |\n|---|--:|--:|--:|--:|")
    for title, runs in runs_by_title.items():
        ours, polars, duckdb = (summary(runs[name]) for name in ("pipecfg", "polars", "duckdb"))
        figures = ours.time, ours.time / polars.time, ours.time / duckdb.time, ours.memory / polars.memory
        print(f"| {title} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


def print_table(table):
    widths = [max(map(len, column)) for column in zip(HEADER, *table, strict=True)]
    for row in [HEADER, *table]:
        cells = (f"{cell:{'>' if index in FIGURES else '<'}{widths[index]}}" for index, cell in enumerate(row))
        print("  ".join(cells).rstrip())
