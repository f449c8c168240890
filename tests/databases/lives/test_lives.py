"""Plays random lives of a load against a model. A failure shows the life's name, its events and its pipeline."""

import json
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.databases.lives.life import Life
from tests.databases.lives.places import World

SOURCES = ["files", "csv", "sqlite", "api", "postgres"]
LOCAL = ["csv", "parquet", "folder", "partitions", "delta", "sqlite"]
IN_STORE = ["s3 csv", "s3 parquet", "s3 folder", "s3 delta"]


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        since = datetime.fromisoformat(parse_qs(url.query)["since"][0])
        rows = [row._asdict() for row in self.server.rows[url.path] if row.at >= since]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"data": rows}, default=datetime.isoformat).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.url, server.rows = f"http://127.0.0.1:{server.server_port}", {}
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def play(tmp_path, api, monkeypatch):
    def play_one(seed, source, kinds, days=2, kills=0.0, **servers):
        (folder := tmp_path / f"life{seed}").mkdir()
        Life(World(folder, folder.name, api, **servers), seed, source, kinds, kills).play(days)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return play_one


def starting_with(kinds, number):
    return [*kinds[number % len(kinds) :], *kinds[: number % len(kinds)]]


@pytest.mark.parametrize("seed", range(12))
def test_a_life(play, seed):
    play(seed, SOURCES[seed % 4], starting_with(LOCAL, seed // 2), kills=seed % 6 == 0)


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", [*LOCAL, "postgres"])
def test_many_lives(play, postgres, source, kind):
    kinds = [*LOCAL, "postgres"]
    first = 1000 * (1 + SOURCES.index(source)) + 100 * kinds.index(kind)
    for seed in range(first, first + 7):
        play(seed, source, starting_with(kinds, kinds.index(kind)), kills=0.1, postgres=postgres.url)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(7000, 7004))
def test_lives_on_duckdb(play, seed):
    play(seed, ["duckdb", "files", "sqlite", "csv"][seed % 4], ["duckdb", "csv", "duckdb"], kills=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8000, 8004))
def test_lives_on_mysql(play, mysql, seed):
    mysql.sql(f"create database {(trial := mysql.url.rpartition('/')[2] + '_trial')}")
    try:
        play(seed, ["mysql", "files", "sqlite", "csv"][seed % 4], ["mysql", "csv", "mysql"], kills=0.2, mysql=mysql.url)
    finally:
        mysql.sql(f"drop database {trial}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", IN_STORE)
def test_lives_on_s3(play, postgres, s3, kind):
    for number, source in enumerate(SOURCES):
        seed = 9000 + 100 * IN_STORE.index(kind) + number
        play(seed, source, [kind, "csv", "sqlite"], days=1, kills=0.3, postgres=postgres.url, bucket=s3.url)
