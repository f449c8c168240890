"""The workbench's everyday paths."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.server.workbench.conftest import SALES

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def test_a_fault_is_fixed_by_completion_and_the_result_is_read(bench):
    bench.open(SALES)
    bench.append("      - sort: amou")
    expect(bench.faults).to_contain_text("Line 9")
    expect(bench.page.locator(".fault-mark").first).to_be_visible()
    bench.complete("amount")
    expect(bench.faults).to_contain_text("No faults")
    bench.click("Save and run")
    expect(bench.result.locator("td")).to_have_text(["3", "DE", "45", "1", "DE", "120"])
    assert bench.file.read_text() == f"{SALES}      - sort: amount"


@pytest.mark.parametrize(
    ("typed", "word"),
    [
        ("      - aggr", "aggregate"),
        ("      - join:\n          expe", "expect"),
        ("      - join: {on: id, ho", "how"),
        ("      - join: {how: an", "anti"),
        ("      - show:\n        retr", "retry"),
        ("      - use: context:ord", "orders"),
        ("      - limit: ${lea", "least"),
        ("trig", "triggers"),
    ],
)
def test_completion(bench, typed, word):
    bench.open(SALES)
    bench.append(typed)
    bench.complete(word)
    expect(bench.page.locator(".editor")).to_contain_text(re.sub(r"\w+$", word, typed.splitlines()[-1].strip()))


def test_cells_are_shown_as_they_are(bench):
    (bench.api.folder / "markup.csv").write_text(f"{MARKUP},n\n{MARKUP},9007199254740993\n")
    bench.open(f'description: "{MARKUP}"\npipeline:\n  - read: markup.csv\n  - select: ["{MARKUP}", n]\n')
    bench.click("Run")
    expect(bench.result.locator("td")).to_have_text([MARKUP, "9007199254740993"])
    expect(bench.result.locator("th").first).to_contain_text(MARKUP)
    bench.page.get_by_role("tab", name="Graph").click()
    expect(bench.page.locator(".picture")).to_contain_text("<img")
    expect(bench.page.locator("main img")).to_have_count(0)
    bench.page.get_by_role("link", name="Pipelines").click()
    expect(bench.page.get_by_text(MARKUP)).to_be_visible()


def test_a_conflicting_save_loses_neither_version(bench):
    bench.refusals = [412]
    bench.open(SALES)
    bench.append("# mine")
    bench.file.write_text(f"{SALES}# theirs")
    bench.click("Save")
    expect(bench.page.get_by_role("dialog").locator("mark")).to_have_text(["# theirs", "# mine"])
    bench.click("Save mine as a copy")
    expect(bench.page.get_by_role("heading", level=1)).to_have_text(f"{bench.name}-copy")
    assert bench.file.read_text() == f"{SALES}# theirs"
    assert bench.file.with_stem(f"{bench.name}-copy").read_text() == f"{SALES}# mine"


def test_saving_keeps_line_ends(bench):
    bench.open(text := SALES.replace("\n", "\r\n"))
    bench.append("# Größe")
    bench.page.keyboard.press("Control+s")
    expect(bench.page.get_by_text("Saved", exact=True)).to_be_visible()
    assert bench.file.read_bytes() == f"{text}# Größe".encode()


def test_a_preview_writes_nothing(bench):
    bench.open(f"{SALES}      - write: previewed.csv\n")
    rows = bench.page.get_by_role("tabpanel", name="Rows").locator("tbody tr")
    bench.page.get_by_role("navigation", name="Steps").get_by_role("button", name="write").click()
    expect(rows).to_have_count(2)
    bench.page.get_by_role("tab", name="Graph").click()
    bench.page.locator('.picture [data-line="5"]').first.click()
    expect(bench.page.get_by_role("tabpanel", name="Graph").locator("tbody tr")).to_have_count(3)
    assert not (bench.api.folder / "previewed.csv").exists()
    assert bench.api.get("runs", params={"pipeline": bench.name}).json() == []


def test_leaving_with_unsaved_changes_asks_first(bench):
    bench.open(SALES)
    bench.append("# unsaved")
    asked = []
    bench.page.once("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    bench.page.get_by_role("link", name="Runs").click()
    expect(bench.page).to_have_url(f"{bench.api.url}/#/pipelines/{bench.name}")
    expect(bench.page.locator(".editor")).to_contain_text("# unsaved")
    assert asked == ["Leave this pipeline? Your changes are not saved."]


def test_the_keyboard_previews_a_step_and_leaves_the_editor(bench):
    bench.open(SALES)
    bench.append("      - limit: 1")
    bench.page.keyboard.press("Control+Shift+Enter")
    expect(bench.page.get_by_role("tabpanel", name="Rows").locator("td")).to_have_text(["1", "DE", "120"])
    bench.page.keyboard.press("Escape")
    bench.page.keyboard.press("Tab")
    expect(bench.page.get_by_role("tab", name="Rows")).to_be_focused()


def test_a_result_is_paged_and_downloaded(bench):
    bench.open("environment: {n: 1}\npipeline:\n  - limit: ${n}\n")
    bench.page.get_by_role("tab", name="Run").click()
    bench.page.get_by_text("Environment and input").click()
    bench.page.get_by_label("n", exact=True).fill("52")
    bench.page.get_by_label("JSON, for the first step").fill(json.dumps([{"a": n} for n in range(60)]))
    bench.click("Run with these")
    bench.click("Next")
    expect(bench.result.locator("td")).to_have_text(["50", "51"])
    with bench.page.expect_download() as download:
        bench.click("CSV")
    assert download.value.path().read_text().split() == ["a", *map(str, range(52))]


def test_a_run_shows_its_progress_and_is_cancelled(bench):
    (bench.api.folder / "slow.py").write_text("import time\n\ndef linger():\n    time.sleep(600)\n")
    bench.open("strategies: [slow.py]\npipeline:\n  - linger\n")
    bench.click("Run")
    expect(bench.page.get_by_role("row", name="linger")).to_contain_text("running")
    bench.click("Cancel")
    expect(bench.page.get_by_role("status").filter(has_text="cancelled")).to_be_visible()


def test_a_past_run_shows_its_error(bench):
    bench.file.write_text("pipeline:\n  - fail: out of beans\n")
    id = bench.api.post(f"pipelines/{bench.name}/run").json()["id"]
    bench.visit("runs")
    bench.page.get_by_role("link", name=f"{bench.name} #{id}").click()
    expect(bench.page.get_by_role("alert")).to_contain_text("out of beans")


def test_a_new_pipeline_runs(bench):
    bench.visit("pipelines")
    bench.click("New pipeline")
    bench.page.get_by_label("Name").fill("my first")
    bench.click("Create")
    bench.click("Run")
    expect(bench.result.locator("td")).to_have_text(["North", "120", "South", "80"])


def test_a_strategy_is_tried(bench):
    bench.visit("strategies/filter")
    bench.page.get_by_label("where").fill("country = 'FR'")
    bench.click("Run filter")
    expect(bench.result.locator("td")).to_have_text(["2", "FR", "8"])


def test_the_token_is_asked_for_and_kept_for_the_tab_only(bench):
    bench.refusals = [401]
    page = bench.page
    assert "default-src 'none'" in page.goto(bench.api.url).headers["content-security-policy"]
    page.get_by_label("Token").fill("wrong")
    bench.click("Sign in")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.get_by_label("Token").fill(bench.api.token)
    bench.click("Sign in")
    expect(page.get_by_role("heading", name="Pipelines")).to_be_visible()
    assert page.context.storage_state() == {"cookies": [], "origins": []}


def test_the_token_leaves_the_address(bench):
    bench.page.goto(f"{bench.api.url}/#token={bench.api.token}")
    expect(bench.page.get_by_role("heading", name="Pipelines")).to_be_visible()
    assert bench.api.token not in bench.page.url
