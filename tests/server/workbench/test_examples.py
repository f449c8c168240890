"""Every step of every demo and example shows what it gives."""

import json
import shutil
import sqlite3
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from playwright.sync_api import expect

from tests.server.conftest import Client

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
CONFIGS = sorted([*ROOT.glob("demo/**/pipeline.yaml"), *ROOT.glob("configs/*.yaml")])
REFUSED = {("doubler", "complain › log"): "stops before it reaches"}  # only a failure leads there


def name_of(config):
    return config.parent.name if config.stem == "pipeline" else config.stem


class _Source(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"books": [{"id": 1}], "paging": {"cursor": None}}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for part in ("demo", "configs"):
        shutil.copytree(ROOT / part, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.yaml", "out", ".*"))
    (folder / "out/inbox").mkdir(parents=True)
    shutil.copy(ROOT / "demo/daily/days/2025-06-02.csv", folder / "out/inbox")
    with closing(sqlite3.connect(folder / "out/shop.db")) as shop:
        shop.executescript((ROOT / "demo/daily/days/2025-06-02.sql").read_text())
    with ThreadingHTTPServer(("127.0.0.1", 0), _Source) as source:
        Thread(target=source.serve_forever, daemon=True).start()
        for config in CONFIGS:
            text = config.read_text().replace("127.0.0.1:8000", f"127.0.0.1:{source.server_port}")
            (folder / f"{name_of(config)}.yaml").write_text(text)
        client = Client(folder)
        yield client
        client.stop()
        source.shutdown()


def test_every_step_of_every_example_is_shown(bench, lasting_workers):
    bench.refusals, failures, clicked = [422], {}, 0
    for name in map(name_of, CONFIGS):
        bench.visit(f"pipelines/{name}")
        expect(bench.page.get_by_role("heading", level=1)).to_have_text(name)
        expect(bench.faults).to_contain_text("No faults")
        for step in bench.page.get_by_role("navigation", name="Steps").get_by_role("button").all():
            step.click()
            expect(title := bench.rows.get_by_role("heading", name="›")).to_be_visible()
            if errors := bench.rows.get_by_role("alert").all_inner_texts():
                failures[name, title.inner_text()] = errors[0]
            assert bench.rows.locator("pre").all_inner_texts() != ["null"]
            clicked += 1
    assert failures.keys() == REFUSED.keys(), failures
    assert all(reason in failures[step] for step, reason in REFUSED.items())
    assert clicked > 50
