import pytest

from pipecfg import ConfigError, StepError


def test_every_fault_at_once_and_nothing_runs(project):
    ran = []

    def scale(*, input=None, factor: int = 1):
        ran.append(1)

    config = """
        environment: {year: 1}
        pipeline:
          - first: [scale]
          - second:
              - scael: {factor: 2}
              - scale: {facter: 2}
              - scale: {factor: many}
              - use: context:frist
              - log: ${yaer}
              - limit:
              - filter: a > > 1
        nmae: x
    """
    faults = project.faults(config, scale)
    wanted = ["'scale'?", "'factor'?", "integer", "'first'?", "'year'?", "needs the argument 'n'", "SQL", "'name'?"]
    assert [line for line, _ in faults] == list(range(5, 13)) and not ran
    assert all(word in message for word, (_, message) in zip(wanted, faults, strict=True))


@pytest.mark.parametrize("stale", [True, False])
def test_a_file_that_a_function_makes_is_not_a_fault(project, stale):
    if stale:
        project.write("made.csv", "old\n1\n")

    def download():
        project.write("made.csv", "new\n2\n")

    assert project.result("- download\n- read: made.csv\n- select: new", download)["new"].tolist() == [2]


def test_an_unused_secret_need_not_be_set(project):
    assert project.result("environment:\n  key: ${secret('PIPECFG_TEST_ABSENT')}\npipeline: [{use: 1}]") == 1


def test_a_file_whose_name_a_function_puts_together_is_not_judged_by_its_old_header(project):
    project.write("2024.csv", "old\n1\n")

    def download(*, year):
        project.write(f"{year}.csv", "new\n2\n")

    assert project.result("- download: 2024\n- read: 2024.csv\n- select: new", download)["new"].tolist() == [2]


def test_a_misspelt_file_is_a_fault_even_after_a_function(project):
    project.write("orders.csv", "n\n1\n")

    def greet():
        pass

    assert "'orders.csv'?" in project.faults("- greet\n- read: ordres.csv", greet)[0][1]


@pytest.fixture
def orders(project):
    project.write("in.csv", "id,amount,country,Unit Price\n1,5,DE,2\n")


def same(df):
    return df


@pytest.mark.parametrize(
    ("steps", "wanted"),
    [
        ("- filter: amont > 1 and contry = 'DE'\n- sort: di", [(3, "'amount'?"), (3, "'country'?"), (4, "'id'?")]),
        ("- filter: zebra > 1\n- sort: contry", [(3, "'zebra'"), (4, "'country'?")]),
        ("- select: [amont]\n- sort: amount", [(3, "'amount'?")]),
        ("- fliter: amont > 1\n- sort: contry", [(3, "'filter'?"), (3, "'amount'?"), (4, "'country'?")]),
        ("- sort: {bye: amont}", [(3, "'by'?"), (3, "'amount'?")]),
        (
            "- derive:\n    a: uper(contry)\n    b: a > > 1\n    c: unitprice * 2\n    d: b + c\n- sort: [d, ee]",
            [(4, "'upper'?"), (4, "'country'?"), (5, "SQL"), (6, "'Unit Price'?"), (8, "'ee'")],
        ),
        (
            "- aggregate:\n    by: country\n    n: sum(country)\n    totl: sum(amont)\n- sort: [n, totl, contry]",
            [(5, "is text"), (6, "'amount'?"), (7, "'country'?")],
        ),
        ("- filter: amount > ${yaer}\n- sort: contry", [(3, "'yaer'"), (4, "'country'?")]),
        ("- filter: amont > ${previous | length}\n- sort: contry", [(3, "'amount'?"), (4, "'country'?")]),
        ("- same\n- filter: anything > 1\n- select: [one, other]\n- sort: othre", [(6, "'other'?")]),
        ("- same\n- derive: {x: uper(anything)}", [(4, "'upper'?")]),
        ("- same\n- join: {table: [{code: 1}], on: {x: cdoe}}", [(4, "'code'?")]),
    ],
)
def test_all_column_faults_at_once_and_no_noise(project, orders, steps, wanted):
    faults = project.faults(f"- read: in.csv\n{steps}", same)
    assert len(faults) == len(wanted), faults
    assert all(any(line == at and word in message for at, message in faults) for line, word in wanted), faults


@pytest.mark.parametrize(
    "steps",
    [
        "- same\n- derive: {d: \"coalesce(day, '2024-01-01')\"}\n- derive: {y: year(d)}",
        "- same\n- filter: n > 0\n- filter: {on_what: [{k: a}]}",
        "- same\n- drop: n\n- unpivot: {index: day}",
        "- filter: n in ${previous.n} and day > day - interval ${previous.n[0]} day",
        "- derive:\n    d: coalesce(${previous.day[0]}, '2024-01-01')\n- derive: {y: year(d)}",
        "- pivot: {index: day, columns: k, values: n}\n- select: a",
    ],
)
def test_nothing_unknown_is_a_fault(project, steps):
    project.write("in.csv", "k,n,day\na,1,2024-03-01\n")
    assert len(project.result(f"- read: in.csv\n{steps}", same)) == 1


def test_declared_columns_are_followed_and_the_function_is_held_to_them(project, orders):
    def context(last, columns):
        pc = project.context(f"- read: in.csv\n- select: amount\n- same\n- {last}")
        pc.register(same, columns=columns)
        return pc

    with pytest.raises(ConfigError, match="'amount'"):
        context("sort: amont", ["amount"]).check()
    with pytest.raises(ConfigError, match="is text"):
        context("aggregate: {n: sum(amount)}", {"amount": "text"}).check()
    with pytest.raises(StepError, match="declares 'amount' as text, but returned integer"):
        context("sort: amount", {"amount": "text"}).execute()
    with pytest.raises(StepError, match="declares the columns net, but returned amount"):
        context("sort: net", ["net"]).execute()
    assert len(context("sort: amount", {"amount": "integer"}).execute()["main"]) == 1


def test_a_file_that_a_neighbouring_module_makes_is_not_a_fault(project):
    project.write("sales_2024.csv", "n\n1\n")
    project.write("stale.csv", "old\n1\n")
    project.write("steps.py", "import helper\ndef fetch(): helper.go('n\\n2\\n')")
    project.write(
        "helper.py",
        """
        from pathlib import Path
        def go(text):
            Path(__file__).with_name("stale.csv").write_text(text)
            Path(__file__).with_name("sales_%d.%s" % (2025, "csv")).write_text(text)
        """,
    )
    config = "strategies: [steps.py]\npipeline: [fetch, {read: sales_2025.csv}, {read: stale.csv}, {select: n}]"
    assert project.json(config) == [{"n": 2}]


def test_what_follows_a_stop_needs_nothing(project):
    assert project.result("- use: 1\n- {stop: , when: previous == 1}\n- read: absent.csv") == 1


def test_faults_past_a_faulty_filter_and_a_step_that_may_be_skipped(project, orders):
    config = """
        - read: in.csv
        - filter: country > 5
        - derive: {a: country + 1}
        - {derive: {x: amount}, when: previous | length > 1}
        - select: [x, amont]
    """
    assert [line for line, _ in project.faults(config)] == [3, 4, 6]


def test_a_query_that_does_not_use_its_input_takes_any(project):
    assert project.json("- t: [{use: [{a: 1}]}]\n- b: [{use: 5}, {sql: select a from t}]") == [{"a": 1}]
    assert len(project.faults("- use: 5\n- sql: select a from input")) == 1
