import pytest

from pipecfg.spec.pandas_words import STEPS

HEAD = "- other: [read: other.csv]\n- main:\n  - read: a.csv\n"
HABITS = {
    "groupby: k": "use 'aggregate'",
    "merge: {right: other, on: k}": "use 'join'",
    "dropna": "filter: x is not null",
    "fillna: 0": "fill: {x: 0}",
    "assign: {y: a * 2}": "use 'derive'",
    "sort: {by: a, ascending: false}": "x desc",
    "sort: a\n    ascending: false": "x desc",
    "join: {table: 'context:other', on: k, how: outer}": "how: full",
    "join: {table: 'context:other', right_on: k}": "on: {left_name: right_name}",
    "rename: {columns: {a: b}}": "rename: {old: new}",
    "cast: {a: int64}": "a: integer",
    "write: {path: b.csv, index: false}": "never written",
    "filter: a > 5 & a < 15": "write: a > 5 and a < 15",
    "filter: (a > 5) & (k == 'x & y') | ~(a = 1)": "write: (a > 5) and (k == 'x & y') or not (a = 1)",
    "filter: a > ${1} & a < 15": "write: a > ${…} and a < 15",
    "filter: df.k.isin(['x', 'y'])": "write: k in ('x', 'y')",
    "derive: {big: a > 1 | a.isna()}": "write: a > 1 or a is null",
    "filter: unit price > 5": "backticks; write: '`unit price` > 5'",
    "derive: {b: a * Unit Price}": "write: a * `Unit Price`",
    "aggregate: {by: k, b: sum(unit price)}": "write: sum(`unit price`)",
    "join: {table: other, on: k}": "write context:other",
    "union: [other]": "write context:other",
    "union: other": "write context:other",
    "filter: {on_what: other}": "write context:other",
    "use: other": "write context:other",
    "read: other": "write use: context:other",
}


@pytest.fixture(autouse=True)
def _files(project):
    project.write("a.csv", "k,a,unit price\nx,1,2\n")
    project.write("other.csv", "k,z\nx,1\n")


@pytest.mark.parametrize("step", HABITS)
def test_a_habit_is_one_fault_that_says_what_to_write(step, project):
    ((_, message),) = project.faults(f"{HEAD}  - {step}\n  - limit: 1\n  - select: k")
    assert HABITS[step] in message


def test_checking_goes_on_past_a_habit_whose_meaning_is_plain(project):
    faults = project.faults(f"{HEAD}  - join: {{table: other, on: k, how: outer}}\n  - select: [z, nope]")
    assert [line for line, _ in faults] == [5, 5, 6] and "'nope'" in faults[2][1]


def test_a_space_in_a_name_is_explained_after_a_function(project):
    def same(t):
        return t

    ((_, message),) = project.faults(f"{HEAD}  - same\n  - filter: unit price > 5", same)
    assert "column name" in message


def test_a_function_that_got_a_jobs_name_says_so(project):
    def enrich(t, other):
        return t.merge(other)

    assert "write context:other" in str(project.failure(f"{HEAD}  - enrich: {{other: other}}", enrich))


def test_a_function_may_have_pandas_name(project):
    def dropna(t):
        return len(t)

    assert project.result(f"{HEAD}  - dropna", dropna) == 1


@pytest.mark.parametrize("step", sorted(set(STEPS.values())))
def test_each_suggested_step_is_sound(step, project):
    def rows():
        return []

    with project.context(f"- other: [rows]\n- main:\n  - rows\n  - {step}", rows) as pc:
        assert pc.compile().faults == []
