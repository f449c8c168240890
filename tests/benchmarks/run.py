"""Time pipecfg beside its peers. `make bench-setup` comes first; workloads.toml says what is run.

A child's peak memory starts at its parent's, so this process loads no table: compare.py does that.
"""

import argparse
import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
import tomllib
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from report import Run, print_summary, print_table, rows

HERE = Path(__file__).absolute().parent
BENCH = HERE.parents[1] / ".bench"
RSS_UNIT = 1 if sys.platform == "darwin" else 1024
TIMEOUT_SECONDS = 300
PR_SET_CHILD_SUBREAPER = 36
ENVIRONMENT = {
    **os.environ,
    # `python` is the peers'; `pipecfg` is the one beside this interpreter.
    "PATH": os.pathsep.join([str(BENCH / "peers/bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
    "PYTHONDONTWRITEBYTECODE": "",
    "PIPECFG_HOME": ".pipecfg",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "AWS_ACCESS_KEY_ID": "bench",
    "AWS_SECRET_ACCESS_KEY": "bench",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "KEDRO_DISABLE_TELEMETRY": "true",
    "HAMILTON_TELEMETRY_ENABLED": "false",
}


class Failure(Exception):
    pass


@dataclass
class Contestant:
    """The keys are explained in workloads.toml."""

    name: str
    home: Path
    folder: str
    run: str
    data: str = "sf1"
    prepare: str = ""
    env: dict = field(default_factory=dict)
    answer: str = "same"
    must: dict = field(default_factory=dict)
    aim: dict = field(default_factory=dict)
    plus_start_up: bool = False
    budget: int = 0


def contestants(workload, entry, options):
    defaults = {"folder": workload} | {
        key: value for key, value in entry.items() if key not in ("contestants", "title", "store")
    }
    everyone = [
        Contestant(name, BENCH / "scratch" / workload / name, **defaults | own)
        for name, own in entry["contestants"].items()
    ]
    chosen = [each for each in everyone if not options.only or each.name in options.only]
    chosen = [replace(each, data=options.data) if each.data == "sf1" else each for each in chosen]
    if any(each.plus_start_up for each in chosen) and not options.summary:
        chosen += [on_ten_rows(each) for each in chosen]
    return chosen


def on_ten_rows(contestant):
    name = f"{contestant.name}-start-up"
    return replace(contestant, name=name, home=contestant.home.with_name(name), data="ten", answer="own")


def furnish(contestant):
    shutil.rmtree(contestant.home, ignore_errors=True)
    shutil.copytree(HERE / "workloads" / contestant.folder, contestant.home)
    (contestant.home / "data").symlink_to(BENCH / contestant.data)


def measure(contestant, command):
    home, environment = contestant.home, ENVIRONMENT | contestant.env
    with open(home / "stdout", "wb") as stdout, open(home / "stderr", "wb") as stderr:
        start = time.perf_counter()
        with subprocess.Popen(
            shlex.split(command), cwd=home, env=environment, stdout=stdout, stderr=stderr, process_group=0
        ) as process:
            timer = threading.Timer(TIMEOUT_SECONDS, process.kill)
            timer.daemon = True
            timer.start()
            _, status, usage = os.wait4(process.pid, 0)
            usages = [usage, *left_behind(process.pid)]
            seconds = time.perf_counter() - start
            timer.cancel()
    if status:
        ending = f"status {os.waitstatus_to_exitcode(status)} after {seconds:.0f} s"
        raise Failure(f"`{command}` in {home} ended with {ending}\n{(home / 'stderr').read_text()[-1500:]}")
    cpu = sum(each.ru_utime + each.ru_stime for each in usages)
    return Run(seconds, cpu, sum(each.ru_maxrss for each in usages) * RSS_UNIT / 1e6)


def left_behind(group):
    """Wait for what a contestant has left running, such as Spark's JVM, and yield the usage of each."""
    with suppress(ChildProcessError):
        while True:
            yield os.wait4(-group, 0)[2]


@contextmanager
def serving(racers):
    command = [sys.executable, HERE / "store.py", BENCH / racers[0].data]
    with subprocess.Popen(command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as store:
        if not (endpoint := store.stdout.readline().strip()):
            raise Failure("the store did not start")
        for contestant in racers:
            contestant.env = contestant.env | {"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint}
        yield


def take_turn(contestant):
    shutil.rmtree(contestant.home / "out", ignore_errors=True)
    (contestant.home / "out").mkdir()
    if contestant.prepare:
        measure(contestant, contestant.prepare)
    return measure(contestant, contestant.run)


def compare_answers(racers):
    first, *others = racers
    for other in others:
        if "own" not in (first.answer, other.answer):
            command = [sys.executable, HERE / "compare.py", first.home, other.home, other.answer]
            if subprocess.run(command).returncode:
                raise Failure(f"the answers of {first.name} and {other.name} differ")


def race(racers, rounds):
    for contestant in racers:
        furnish(contestant)
        take_turn(contestant)
    compare_answers(racers)
    runs = {contestant.name: [] for contestant in racers}
    for _ in range(rounds):
        for contestant in racers:
            runs[contestant.name].append(take_turn(contestant))
    compare_answers(racers)
    return runs


def parse_options(workloads):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(workloads)}")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each contestant, after one warm-up")
    parser.add_argument("--only", nargs="+", metavar="CONTESTANT", help="leave the other contestants out")
    parser.add_argument("--data", default="sf1", choices=["sf1", "sf0.1", "sf0.01"], help="use this in place of sf1")
    parser.add_argument("--summary", action="store_true", help="run only the first table of the docs")
    options = parser.parse_args()
    if options.summary:
        options.only = ["pipecfg", "polars", "duckdb"]
    offered = [name for name, entry in workloads.items() if "title" in entry or not options.summary]
    options.names = options.names or offered
    if unknown := set(options.names) - set(offered):
        parser.error(f"no workload {', '.join(unknown)}; there are {', '.join(offered)}")
    known = {name for workload in options.names for name in workloads[workload]["contestants"]}
    if unknown := set(options.only or []) - known:
        parser.error(f"no contestant {', '.join(unknown)}; there are {', '.join(sorted(known))}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not all((BENCH / path).exists() for path in ("peers/installed", f"{options.data}/variants")):
        parser.error("the peers or the data are missing; run `make bench-setup`")
    return options


def main():
    workloads = tomllib.loads((HERE / "workloads.toml").read_text())
    options = parse_options(workloads)
    if sys.platform == "linux":  # so that orphans become this process's children
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    table, summary, failed = [], {}, []
    for name in options.names:
        if racers := contestants(name, workloads[name], options):
            print(f"running {name}", file=sys.stderr)
            try:
                with serving(racers) if workloads[name].get("store") else nullcontext():
                    runs = race(racers, options.rounds)
            except Failure as failure:
                print(f"{name}: {failure}", file=sys.stderr)
                failed.append(name)
                continue
            if options.summary:
                summary[workloads[name]["title"]] = runs
            else:
                table += rows(name, next(iter(workloads[name]["contestants"])), racers, runs)
    if options.summary:
        print_summary(summary)
    else:
        print_table(table)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
