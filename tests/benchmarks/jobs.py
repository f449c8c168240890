"""Time jobs side by side: eight sources that wait beside one, and 500 trivial jobs beside an earlier revision."""

import argparse
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from tempfile import TemporaryDirectory
from threading import Thread

ROOT = Path(__file__).parents[2]
WAIT = 2  # seconds, for each answer


class SlowApi(BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(WAIT)
        body = json.dumps([{"source": self.path, "n": n} for n in range(100)]).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def measure(jobs, options, code):
    """Return the elapsed and the CPU seconds of one run, in a new folder."""
    with TemporaryDirectory() as folder:
        Path(folder, "p.yaml").write_text("pipeline:\n" + "".join(f"  - {job}\n" for job in jobs))
        command = [sys.executable, "-m", "pipecfg", "run", "p.yaml", *options]
        start, used = time.perf_counter(), sum(getrusage(RUSAGE_CHILDREN)[:2])
        subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(code)}, check=True, capture_output=True)
        return time.perf_counter() - start, sum(getrusage(RUSAGE_CHILDREN)[:2]) - used


def compare(name, ours, theirs, target, rounds):
    times = [(measure(*ours), measure(*theirs)) for _ in range(rounds)]
    (seconds, cpu), (peer_seconds, peer_cpu) = (min(runs) for runs in zip(*times, strict=True))
    ratios = f"{seconds / peer_seconds:.2f} (target {target}); of CPU {cpu / peer_cpu:.2f}"
    print(f"{name:42} {seconds:5.2f} s / {peer_seconds:5.2f} s = {ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", metavar="REVISION", default="HEAD", help="the peer of the trivial jobs")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    server = Server(("127.0.0.1", 0), SlowApi)
    Thread(target=server.serve_forever, daemon=True).start()
    api, parallel = f"http://127.0.0.1:{server.server_port}", ["--parallel", "8"]
    for name, target in {"files": "s{}.csv", "one SQLite file": "{{database: 'sqlite:///wh.db', table: s{}}}"}.items():
        sources = [f"s{n}: [request: '{api}/{n}', write: {target.format(n)}]" for n in range(8)]
        compare(
            f"eight sources / one, into {name}", (sources, parallel, ROOT), (sources[:1], [], ROOT), 1.3, options.rounds
        )
    with TemporaryDirectory() as before:
        archive = subprocess.run(
            ["git", "archive", options.before, "pipecfg"], cwd=ROOT, check=True, capture_output=True
        )
        subprocess.run(["tar", "x"], cwd=before, input=archive.stdout, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", before, ROOT / "pipecfg"], check=True)
        jobs = [f"j{n}: [use: {n}]" for n in range(500)]
        for name, settings in {"in order": [], "side by side": parallel}.items():
            compare(f"500 trivial jobs {name} / before", (jobs, settings, ROOT), (jobs, [], before), 1, options.rounds)


if __name__ == "__main__":
    main()
