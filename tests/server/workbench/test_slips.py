"""The screens stay true when a user slips, when a file is not what it seems, and when something else changes things."""

import re
import sqlite3
from contextlib import closing

import duckdb
import pytest
from playwright.sync_api import expect

from pipecfg import PipelineContext
from tests.server.conftest import Client
from tests.server.workbench.conftest import SALES

pytestmark = pytest.mark.slow

NET = "Region;Net amount;Year\nNorth;1.234,50 €;2024\nNorth;10,00 €;2025\n"
PHONE = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "net.csv").write_text(NET)
    (folder / "Products 2025.csv").write_text("day\n2025-03-04\n")
    sheets = {"Cover": [{"Yearly report": "Read on"}], "Sales 25": [{"a": 1, "b": 2}], "Costs": [{"a": 3, "b": 4}]}
    PipelineContext({"pipeline": [{"write": {"path": str(folder / "book.xlsx"), "sheets": sheets}}]}).execute()
    client = Client(folder, grace=0.1)
    yield client
    client.stop()


def choose(bench, label, name, text):
    file = {"name": name, "mimeType": "text/csv", "buffer": text.encode()}
    bench.page.get_by_label(label, exact=True).set_input_files(file)


def test_no_value_is_said_in_words(bench):
    bench.open("pipeline:\n  - use: {value: null}\n")
    bench.step("use")
    expect(bench.rows).to_contain_text("There are no rows")
    bench.click("Run")
    expect(bench.result).to_contain_text("There are no rows")


def test_a_double_click_on_a_form_is_one_run(bench):
    bench.visit("strategies/write")
    bench.page.get_by_label("path", exact=True).fill("once.csv")
    bench.page.get_by_label("mode").select_option("append")
    bench.page.get_by_role("button", name="Run write").dblclick()
    expect(bench.result.locator("tbody tr")).to_have_count(3)
    assert [run["trigger"] for run in bench.api.get("runs").json()].count("call write") == 1
    assert len((bench.api.folder / "once.csv").read_text().split()) == 4


def test_the_starter_totals_money(bench):
    bench.visit("files/net.csv")
    bench.click("Start a pipeline")
    bench.click("Create")
    expect(bench.faults).to_contain_text("No faults")
    bench.page.evaluate("ace.edit(document.querySelector('.editor')).replace('- write', {needle: '#- write'})")
    bench.click("Save and run")
    expect(bench.page.get_by_role("group", name="out/summary.xlsx")).to_be_visible()
    expect(bench.result.locator("td")).to_have_text(["North", "2", "1244.5"])
    expect(bench.result.locator("th").last).to_contain_text("total_net_amount")


def test_a_workbook_opens_behind_its_cover(bench):
    bench.visit("files/book.xlsx")
    sheets = bench.page.get_by_role("group", name="Sheets")
    expect(sheets.get_by_role("button", pressed=True)).to_have_text("Sales 25")
    expect(bench.page.locator("td")).to_have_text(["1", "2"])
    bench.click("Costs")
    expect(sheets.get_by_role("button", pressed=True)).to_have_text("Costs")
    expect(bench.page.locator("td")).to_have_text(["3", "4"])


def test_a_sheet_that_needs_an_option_is_still_the_first(bench):
    bench.refusals = [422]
    sheets = {"Days": [{"day": "01/02/2024", "n": 1}], "Other": [{"a": 3, "b": 4}]}
    PipelineContext(
        {"pipeline": [{"write": {"path": str(bench.api.folder / "days.xlsx"), "sheets": sheets}}]}
    ).execute()
    bench.visit("files/days.xlsx")
    expect(bench.page.get_by_role("button", pressed=True)).to_have_text("Days")
    bench.click("Start a pipeline")
    expect(bench.page.get_by_role("dialog")).to_contain_text(re.compile('sheet: "?Days'))


@pytest.mark.parametrize(("file", "connect"), [("shop.db", sqlite3.connect), ("shop.duckdb", duckdb.connect)])
def test_a_database_opens_table_by_table(bench, file, connect):
    with closing(connect(str(bench.api.folder / file))) as db:
        for table, number in (("items", 1), ("my sales", 7)):
            db.execute(f'create table "{table}" (shop text, amount integer)')
            db.execute(f"""insert into "{table}" values {", ".join([f"('York', {number})"] * 150)}""")
        db.commit()
        if file.endswith("duckdb"):
            db.execute("create schema raw; create table raw.notes (n integer)")
    bench.visit(f"files/{file}")
    names = ["items", "my sales", *["raw.notes"] * file.endswith("duckdb")]
    expect(bench.page.get_by_role("group", name="Tables").get_by_role("button")).to_have_text(names)
    expect(bench.page.get_by_text("The first 100 rows")).to_be_visible()
    bench.click("my sales")
    expect(bench.page.locator("td").last).to_have_text("7")
    bench.click("Start a pipeline")
    bench.page.get_by_label("Name").fill(file)
    bench.click("Create")
    bench.click("Run")
    expect(bench.result.locator("td")).to_have_text(["York", "150", "1050"])


def test_names_of_several_words_sheets_and_functions_are_completed(bench):
    with bench.page.expect_response("**/api/files"):
        bench.open(start := "pipeline:\n  - read: net.csv\n  - ")
    for typed, chosen, line in [
        ("sort: Net a", "Net amount", 'sort: "`Net amount`"'),
        ('sort: "Net a', "Net amount", 'sort: "`Net amount`"'),
        ("filter: 1 < `Net", "Net amount", "filter: 1 < `Net amount`"),
        ("select: [Year, 'Net ", "Net amount", "select: [Year, Net amount]"),
        ("read: Products 2", "Products", "read: Products 2025.csv"),
        ('read: "Prod', "Products", "read: Products 2025.csv"),
        ("read: {path: book.xlsx, sheet: Sales 2", "Sales 25", "read: {path: book.xlsx, sheet: Sales 25"),
        ("derive: {m: monthn", "monthname", "derive: {m: monthname()"),
    ]:
        bench.page.locator(".editor .ace_scroller").click()
        bench.page.keyboard.press("Control+a")
        bench.page.keyboard.insert_text(start)
        bench.page.keyboard.type(typed)  # key by key, so that the editor closes quotes and brackets
        bench.page.keyboard.press("Escape" if bench.offered.is_visible() else "Shift")
        bench.complete(chosen)
        assert bench.text() == start + line


def test_the_way_to_a_month_is_shown(bench):
    derive = "pipeline:\n  - read: Products 2025.csv\n  - derive:\n      a: {}\n      b: {}\n"
    bench.open(derive.format("to_char(day, 'YYYY-MM')", "strftime(day, 'yyyy-mm')"))
    expect(bench.faults.get_by_role("button")).to_contain_text(["strftime(day, '%Y-%m')", "has no % code"])


def test_only_a_rename_that_is_done_saves_the_changes(bench):
    bench.refusals = [412]
    (taken := bench.file.with_stem("taken")).write_text(SALES)
    bench.open(SALES)
    bench.append("# mine")
    bench.click("Rename")
    bench.page.get_by_label("Name", exact=True).fill("taken")
    bench.page.keyboard.press("Enter")
    expect(bench.page.get_by_role("alert")).to_contain_text("exists")
    bench.click("Cancel")
    assert bench.file.read_text() == taken.read_text() == SALES
    bench.click("Rename")
    bench.page.get_by_label("Name", exact=True).fill("free")
    bench.page.keyboard.press("Enter")
    expect(bench.page.get_by_role("heading", level=1)).to_have_text("free")
    assert bench.file.with_stem("free").read_text() == f"{SALES}# mine"


def test_a_conflict_says_what_is_lost_and_its_notice_goes_with_it(bench):
    bench.open(SALES)
    bench.file.write_text(f"{SALES}# theirs")
    bench.click("Compare")
    expect(bench.page.get_by_role("region", name="Yours")).to_contain_text("Their changes are erased")
    bench.click("Cancel")
    bench.file.write_text(SALES)
    expect(bench.page.get_by_text("The file has changed")).to_be_hidden()


@pytest.mark.parametrize("renames", [True, False])
def test_a_new_pipeline_has_no_runs_of_an_earlier_one_with_its_name(bench, renames):
    api, path = bench.api, f"pipelines/{bench.name}"
    api.put(path, content="pipeline: [use: first]\n")
    id = api.post(f"{path}/run").json()["id"]
    assert (api.post(f"{path}/rename", json={"name": "moved"}) if renames else api.delete(path)).is_success
    api.put(path, content="pipeline: [use: second]\n")
    with bench.page.expect_response("**/api/runs?*") as listed:
        bench.visit(path)
    assert listed.value.json() == []
    expect(bench.tab("Run")).to_contain_text("Not run yet")
    bench.visit(f"runs/{id}")
    expect(bench.result).to_contain_text("first")
    expect(bench.page.get_by_role("heading", level=1)).to_have_text("moved" if renames else f"{bench.name} (deleted)")


def test_the_run_tab_follows_a_later_run_and_run_keeps_the_focus(bench):
    bench.open("environment: {least: 0}\npipeline:\n  - read: orders.csv\n  - check: amount > ${least}\n")
    bench.click("Run")
    expect(bench.result.locator("tbody tr")).to_have_count(3)
    expect(bench.page.get_by_role("button", name="Run", exact=True)).to_be_focused()
    expect(panel := bench.page.get_by_role("tabpanel", name="Run")).to_contain_text("· workbench")
    bench.api.service.submit(bench.name, environment={"least": 50}, trigger="event late", from_http=False)
    expect(panel.get_by_role("alert")).to_contain_text("is false in 2 rows")
    expect(panel).to_contain_text("event late")


def test_rows_and_results_are_marked_when_their_input_or_text_changes(bench):
    (inbox := bench.api.folder / "inbox").mkdir()
    (inbox / "a.csv").write_text("n\n1\n")
    bench.open("pipeline:\n  - read: inbox/*.csv\n  - write: copy.csv\n")
    bench.step("read")
    expect(bench.rows.locator("td")).to_have_text(["1"])
    bench.click("Run")
    expect(bench.result.locator("td")).to_have_text(["1"])
    notes = bench.page.locator('[role="tabpanel"]:is([aria-label="Rows"], [aria-label="Run"]) .outdated')
    expect(notes).to_have_text(["", ""])
    (inbox / "b.csv").write_text("n\n2\n")
    expect(notes).to_contain_text(["before inbox/b.csv changed"] * 2)
    bench.click("Run")
    expect(bench.result.locator("td")).to_have_text(["1", "2"])
    expect(notes.last).to_be_hidden()
    bench.append("# later")
    expect(notes).to_contain_text(["your last change", "the pipeline's text changed"])


def test_an_upload_stays_among_the_files_wherever_it_is_dropped(bench):
    bench.refusals = [403]
    bench.visit("files")
    (folder := bench.page.get_by_label("Upload into folder")).fill("../pipelines")
    bench.drop("stray.csv", "n\n1\n")
    expect(bench.page.get_by_role("alert")).to_contain_text("plain relative name")
    assert not list(bench.api.folder.glob("stray*"))
    folder.fill("in")
    bench.drop("stray.csv", "n\n1\n")
    expect(bench.page.get_by_text("Uploaded")).to_contain_text("in/stray.csv")


def test_a_form_takes_yaml_rows_and_a_file_for_each_table(bench):
    bench.visit("strategies/join")
    bench.page.get_by_label("on", exact=True).fill("id")
    choose(bench, "Or a file for table", "same.csv", "id,city\n1,Oslo\n2,Bern\n")
    choose(bench, "Or a file", "same.csv", "id\n2\n")
    bench.click("Run join")
    expect(bench.result.locator("td")).to_have_text(["2", "Bern"])
    bench.page.get_by_role("button", name="Remove the file").last.click()
    bench.page.get_by_label("JSON or YAML").fill("- id: 1\n  n: 5\n- {id: 2, n: 6}")
    bench.click("Run join")
    expect(bench.result.locator("td")).to_have_text(["1", "5", "Oslo", "2", "6", "Bern"])


def test_outputs_that_are_no_tables_open_and_records_are_a_table(bench):
    (bench.api.folder / "bill.pdf").write_bytes(b"%PDF-1.4\n")
    texts = "".join(f"  - use: All done\n  - save: {name}\n" for name in ("note.txt", "note.md"))
    bench.open(f"pipeline:\n  - load: bill.pdf\n  - save: copy.pdf\n{texts}  - use: [{{a: 1}}, {{a: 2, b: x}}]\n")
    bench.click("Run")
    expect(bench.result.locator("td")).to_have_text(["1", "null", "2", "x"])
    for name, content in (("copy.pdf", "No preview"), ("note.txt", "All done"), ("note.md", "All done")):
        (output := bench.page.get_by_role("group", name=name)).get_by_role("button", name="Open").click()
        expect(output).to_contain_text(content)
        expect(output.get_by_role("table")).to_have_count(0)


def test_the_whole_graph_is_seen_in_a_small_window(bench):
    bench.page.set_viewport_size({"width": 900, "height": 700})
    bench.open("pipeline:\n  - read: orders.csv\n" + "  - limit: 2\n" * 40)
    expect(picture := bench.tab("Graph").locator("svg")).to_be_in_viewport(ratio=0.99)
    assert picture.bounding_box()["height"] > 400


def test_set_values_show_during_a_run_and_after_it_is_killed(bench):
    code = "import signal, time\n\ndef deaf():\n    signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
    (bench.api.folder / "deaf.py").write_text(f"{code}    open('deaf.txt', 'w').close()\n    time.sleep(600)\n")
    bench.open("environment: {shop: Leeds, password: none}\nstrategies: [deaf.py]\npipeline: [deaf]\n")
    bench.set("shop", "York")
    bench.set("password", "open sesame")
    bench.click("Run")
    expect(given := bench.page.locator(".given code")).to_have_text(["shop: York", "password: ***"])
    bench.api.eventually((bench.api.folder / "deaf.txt").exists)
    bench.click("Cancel")
    expect(bench.page.get_by_role("status").filter(has_text="cancelled")).to_be_visible()
    expect(given).to_have_text(["shop: York", "password: ***"])


def test_what_a_silent_server_caused_goes_when_it_answers(bench):
    bench.refusals = ["ERR_CONNECTION_REFUSED"]
    bench.open(SALES)
    silence = bench.page.get_by_text("The server does not answer")
    bench.page.on("dialog", lambda dialog: dialog.accept())
    for act in (lambda: bench.append("# a"), bench.page.get_by_role("link", name="Strategies").click):
        bench.page.route("**/api/**", lambda route: route.abort("connectionrefused"))
        act()
        expect(silence).to_have_count(2)
        bench.page.unroute("**/api/**")
        expect(silence).to_have_count(0)
    expect(bench.page.get_by_role("region", name="Try it")).to_be_visible()


def test_a_phone_shows_the_last_run_with_its_reason_and_zone(bench):
    bench.page.set_viewport_size(PHONE)
    triggers = "triggers: [{schedule: 0 6 29 2 *, timezone: Asia/Tokyo}]"
    bench.file.write_text(f"{triggers}\npipeline: [fail: {'a long reason ' * 9}ends]\n")
    bench.api.post(f"pipelines/{bench.name}/run")
    for place, times in (("pipelines", 2), ("runs", 1)):
        bench.visit(place)
        expect((row := bench.page.locator("tr", has_text=bench.name)).locator("time")).to_have_count(times)
        row.scroll_into_view_if_needed()
        for part in (row.get_by_text("failed", exact=True), row.get_by_text("reason ends")):
            expect(part).to_be_in_viewport(ratio=1)
            assert part.evaluate("it => it.scrollHeight <= it.clientHeight && it.scrollWidth <= it.clientWidth")
        expect(row.locator("time")).to_have_text([re.compile(r"M UTC$")] * times)
