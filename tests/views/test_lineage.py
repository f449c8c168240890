import pytest


@pytest.fixture
def lineage(project):
    project.write("o.csv", "cid,price,qty,day,memo\n1,2,3,2024-01-01,x\n")
    project.write("c.csv", "id,rate,note\n1,0.5,y\n")
    project.write("steps.py", "def mine(table): return table")

    def trace(steps, column="x"):
        config = f"strategies: [steps.py]\npipeline:\n- c: [read: c.csv]\n- o: [read: o.csv, {steps}]"
        done = project.command("lineage", config, f"o.{column}")
        assert done.exit_code == 0, done.stderr
        value, _, rows = done.stdout.partition("These only decide")
        assert "memo" not in done.stdout and "note" not in done.stdout and " key " not in done.stdout
        return [line.strip() for line in value.partition("through")[0].splitlines()[1:]], rows

    return trace


@pytest.mark.parametrize(
    ("steps", "sources", "deciders"),
    [
        ("derive: {a: price * qty, x: a + 1, b: upper(memo)}", ["o.csv: price, qty"], []),
        ("rename: {price: x}, sort: day, check: qty > 0", ["o.csv: price"], []),
        ("rename: {price: x}, sort: day, limit: 1", ["o.csv: price"], ["day"]),
        ("join: {table: 'context:c', on: {cid: id}}, derive: {x: rate}", ["c.csv: rate"], ["cid", "c.csv: id"]),
        ("aggregate: {by: cid, x: sum(price) filter (where qty > 1)}", ["o.csv: price"], ["cid, qty"]),
        ("derive: {x: sum(price) over (partition by cid order by day)}", ["o.csv: price"], ["cid, day"]),
        ("filter: price > 1, aggregate: {x: sum(price)}", ["o.csv: price"], ["o.csv: price  where price > 1"]),
        ("derive: {x: price * qty}, filter: {where: [x > 1]}", ["o.csv: price, qty"], ["price, qty  where [x > 1]"]),
        ("rename: {price: x}, sort: x, limit: 1", ["o.csv: price"], ["sort  o.csv: price"]),
        ("rename: {price: x}, distinct: x", ["o.csv: price"], ["distinct  o.csv: price"]),
        ("aggregate: {x: count(*)}", ["no column's values"], []),
        ("union: ['context:c'], derive: {x: 'coalesce(price, rate)'}", ["c.csv: rate", "o.csv: price"], []),
        ("unpivot: {index: cid, columns: [price, qty], value: x}", ["o.csv: price, qty"], []),
        ("derive: {x: qty * 2}, write: mid.csv, read: mid.csv", ["o.csv: qty"], []),
        (
            "mine, union: ['context:c'], rename: {rate: x}",
            ["c.csv: rate", "mine (line 4): rate (your function hides the way)"],
            [],
        ),
        ("mine", ["mine (line 4): x (your function hides the way)"], []),
        ("mine, fill: {a: 0}, derive: {x: a * b}", ["mine (line 4): a, b (your function hides the way)"], []),
    ],
)
def test_sources_and_deciders(lineage, steps, sources, deciders):
    found, rows = lineage(steps)
    assert found == sources
    assert all(each in rows for each in deciders) and bool(rows) == bool(deciders)


def test_shared_ancestors_are_listed_once(project):
    project.write("o.csv", "x\n1\n")
    jobs = [f"- j{n + 1}: [union: ['context:j{n}', 'context:j{n}'], derive: {{x: x + x}}]" for n in range(60)]
    done = project.command("lineage", "\n".join(["- j0: [read: o.csv]", *jobs]), "j60.x")
    assert done.stdout.count("x = x + x") == 60 and len(done.stdout.splitlines()) == 124


@pytest.mark.parametrize(("target", "says"), [("mian.price", "'main'?"), ("main.pirce", "'price'?"), ("main", "JOB.")])
def test_unknown_names(project, target, says):
    done = project.command("lineage", "- use: {value: [{price: 1}]}", target)
    assert done.exit_code == 2 and says in done.stderr
