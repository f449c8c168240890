"""Time pipecfg beside its peers: `python run.py DATA [WORKLOAD ...]`.

A workload is a folder under workloads/. Its `pipeline.yaml` declares the environment value `data`. Each peer is a
script `with_NAME.py`, which gets that folder as its argument. All print their answer as a JSON list of rows.

Each run is a whole process, imports included. The contestants take turns, so that a busy machine slows them alike.
Peak memory is the resident size, which counts the pages of files that a process has mapped.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

WORKLOADS = Path(__file__).parent / "workloads"
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass
class Run:
    seconds: float
    megabytes: float
    answer: list


def contestants(workload, data):
    ours = ["-m", "pipecfg", "run", workload / "pipeline.yaml", "--set", f"data={data}", "--format", "json"]
    peers = {script.stem.removeprefix("with_"): [script, data] for script in sorted(workload.glob("with_*.py"))}
    return {"pipecfg": ours, **peers}


def measure(arguments):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"This failed; run it to see why: {sys.executable} {' '.join(map(str, arguments))}")
    return Run(seconds, usage.ru_maxrss * RSS_UNIT / 1e6, json.loads(output))


def agree(ours, theirs):
    """Equal, except for the last digits of floats, which depend on the order of a sum."""
    match ours, theirs:
        case list(), list():
            return len(ours) == len(theirs) and all(map(agree, ours, theirs))
        case dict(), dict():
            return ours.keys() == theirs.keys() and all(agree(ours[key], theirs[key]) for key in ours)
        case float(), float():
            return math.isclose(ours, theirs, rel_tol=1e-9)
    return ours == theirs


def race(workload, data, rounds):
    commands = contestants(workload, data)
    runs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, arguments in commands.items():
            runs[name].append(run := measure(arguments))
            ours = runs["pipecfg"][0].answer
            if not ours or not agree(ours, run.answer):
                sys.exit(f"{workload.name}: the answers differ\npipecfg: {ours}\n{name}: {run.answer}")
    return runs


def report(workload, runs):
    print(f"{workload.name}: the answers agree")
    seconds = {name: median(run.seconds for run in each) for name, each in runs.items()}
    megabytes = {name: max(run.megabytes for run in each) for name, each in runs.items()}
    for name in runs:
        line = f"  {name:10}{seconds[name]:7.2f} s{megabytes[name]:8,.0f} MB"
        if name != "pipecfg":
            times, memory = seconds["pipecfg"] / seconds[name], megabytes["pipecfg"] / megabytes[name]
            line += f"   pipecfg takes {times:.2f} times the time and {memory:.2f} times the memory"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder of TPC-H tables as CSV")
    parser.add_argument("workloads", nargs="*", help="all, if none is named")
    parser.add_argument("--rounds", type=int, default=3, help="the median time and the highest peak are reported")
    options = parser.parse_args()
    for workload in [WORKLOADS / name for name in options.workloads] or sorted(WORKLOADS.iterdir()):
        report(workload, race(workload, options.data.absolute(), options.rounds))


if __name__ == "__main__":
    main()
