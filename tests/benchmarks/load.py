"""Loads a server of its own on loopback, kills one of its workers midway, and checks that no run is lost."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from secrets import token_urlsafe
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import psutil

from pipecfg.state.history.runs import History

RUNS, CLIENTS = 2000, 16
PIPECFG = [sys.executable, "-m", "pipecfg"]
TOKEN = token_urlsafe()
CONFIG = """\
pipeline:
  - read: orders.csv
  - filter: amount > 10
  - derive: {gross: amount * 2}
  - sort: gross desc
  - limit: 5
"""


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def run(connection, client):
    connection.request("POST", f"/api/pipelines/p{client}/run", headers={"apitoken": TOKEN})
    answer = connection.getresponse()
    body = json.load(answer)
    assert answer.status == 200, body
    assert body["status"] != "succeeded" or body["error"] or body["result"][0]["gross"] == 198, body
    return body


def megabytes(server):
    return [round(sum(each.memory_info().rss for each in part) / 1e6) for part in ([server], server.children())]


def load(server, port):
    """Gives each run's time and answer, and the memory after each tenth of them."""
    done, memory = [], []

    def client(number):
        connection = HTTPConnection("127.0.0.1", port, timeout=120)
        for _ in range(RUNS // CLIENTS):
            done.append(timed(lambda: run(connection, number)))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, number) for number in range(CLIENTS)]
        for tenth in range(1, 11):
            while len(done) < RUNS * tenth / 10 and not all(each.done() for each in clients):
                time.sleep(0.01)
            memory.append(megabytes(server))
            if tenth == 5:
                max(server.children(), key=lambda worker: worker.cpu_times().user).kill()
    for each in clients:
        each.result()
    return done, memory


def measure(folder):
    (folder / "orders.csv").write_text("id,amount\n" + "".join(f"{n},{n}\n" for n in range(100)))
    for client in range(CLIENTS):  # one each, since runs of one pipeline take turns
        (folder / f"p{client}.yaml").write_text(CONFIG)
    command = [*PIPECFG, "run", str(folder / "p0.yaml"), "--format=json"]
    cold = median(timed(lambda: subprocess.run(command, check=True, capture_output=True))[0] for _ in range(5))
    arguments, environment = [*PIPECFG, "serve", str(folder), "--port=0"], os.environ | {"PIPECFG_TOKEN": TOKEN}
    with subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stderr.readline().rpartition(":")[2])
            connection = HTTPConnection("127.0.0.1", port, timeout=120)
            warm = median([timed(lambda: run(connection, 0))[0] for _ in range(100)][50:])
            seconds, (done, memory) = timed(lambda: load(psutil.Process(server.pid), port))
        finally:
            server.terminate()
    recorded = {each["id"]: each["status"] for each in History(folder).runs(limit=2 * RUNS)}
    times, statuses = [each[0] for each in done], Counter(answer["status"] for _, answer in done)
    print(f"{len(done):,} runs from {CLIENTS} clients: {dict(statuses)}")
    print(f"{len(done) / seconds:.0f} a second; median {median(times):.3f} s; 99% {quantiles(times, n=100)[98]:.3f} s")
    print(f"MB of the server and of its workers, after each tenth: {memory}")
    print(f"a warm run {warm:.3f} s, the command {cold:.3f} s: {warm / cold:.1%}")
    assert len(done) == RUNS and statuses["succeeded"] >= RUNS - 1
    assert all(recorded.get(answer["id"]) == answer["status"] for _, answer in done)
    assert all(last < early * 1.15 for early, last in zip(memory[1], memory[-1], strict=True))
    assert warm < cold / 5


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        measure(Path(scratch))
