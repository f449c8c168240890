"""The workbench, in Chromium. Every test also fails on an error in the console or a request to another origin."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from pipecfg.server.pool import WorkerProcess

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
ORDERS = "id,country,amount\n1,DE,120\n2,FR,8\n3,DE,45\n"
SALES = """\
# Kept   as typed.
environment: {least: 10}
pipeline:
  - orders:
      - read: orders.csv
      - filter: amount >= ${least}
  - largest:
      - use: context:orders
"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        assert os.environ.get("CI") != "true", "CI needs chromium on PATH"
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def lasting_workers(monkeypatch):
    """Keeps a worker that has imported a module, since a new one for each click would take most of a test's time."""
    await_reply = WorkerProcess._await_reply

    def without_restart(worker, item):
        reply = await_reply(worker, item)
        return reply | {"restart": False} if reply and reply["status"] == "succeeded" else reply

    monkeypatch.setattr(WorkerProcess, "_await_reply", without_restart)


class Bench:
    """A tab, and a pipeline that is named after the test."""

    def __init__(self, page, api, name):
        self.page, self.api, self.name, self.file = page, api, name, api.folder / f"{name}.yaml"
        self.refusals = []  # the statuses and network errors that the test provokes, which Chromium logs
        self.faults = page.get_by_role("region", name="Faults")
        self.result = page.get_by_role("region", name="Result")
        self.rows = page.get_by_role("tabpanel", name="Rows")
        self.offered = page.locator(".ace_autocomplete")
        (api.folder / "orders.csv").write_text(ORDERS)

    def visit(self, place):
        self.page.add_init_script(f"sessionStorage.setItem('pipecfg-token', '{self.api.token}')")
        self.page.goto(f"{self.api.url}/#/{place}")

    def open(self, text):
        self.file.write_bytes(text.encode())
        self.visit(f"pipelines/{self.name}")
        expect(self.faults).to_contain_text("fault")

    def append(self, text):
        self.page.locator(".editor .ace_scroller").click()
        self.page.keyboard.press("Control+End")
        self.page.keyboard.insert_text(text)

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def tab(self, name):
        self.page.get_by_role("tab", name=name).click()
        return self.page.get_by_role("tabpanel", name=name)

    def step(self, name):
        self.page.get_by_role("navigation", name="Steps").get_by_role("button", name=name).click()

    def text(self):
        return self.page.evaluate("ace.edit(document.querySelector('.editor')).getValue()")

    def set(self, label, value):
        if not (control := self.page.get_by_label(label, exact=len(label) < 10)).is_visible():
            self.page.get_by_text("Environment and input").click()
        control.fill(value)

    def download(self, within, label):
        with self.page.expect_download() as download:
            within.get_by_role("button", name=label, exact=True).click()
        return download.value.path().read_bytes()

    def drop(self, name, text):
        """Drop a file on the bar at the top, which is far from the list."""
        script = """([name, text]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([text], name));
            document.querySelector('.top').dispatchEvent(new DragEvent('drop', {dataTransfer, bubbles: true}));
        }"""
        expect(self.page.get_by_role("heading", name="Files")).to_be_visible()
        self.page.evaluate(script, [name, text])

    def runs(self):
        return self.api.get("runs", params={"pipeline": self.name}).json()

    def complete(self, word):
        self.page.keyboard.press("Control+Space")
        expect(self.offered.locator(".ace_selected")).to_contain_text(word)
        self.page.keyboard.press("Enter")


@pytest.fixture
def bench(browser, api, request):
    with browser.new_context(viewport={"width": 1400, "height": 900}, timezone_id="UTC") as context:
        page, errors, urls = context.new_page(), [], []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        context.on("request", lambda sent: urls.append(sent.url))
        bench = Bench(page, api, request.function.__name__[5:45].strip("_"))
        yield bench
        bench.file.unlink(missing_ok=True)
    assert [each for each in errors if not any(re.search(f"(of |::){code}", each) for code in bench.refusals)] == []
    assert [url for url in urls if not url.startswith(f"{api.url}/") or api.token in url.partition("#")[0]] == []
