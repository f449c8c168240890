import pytest

ROWS = "k,n\na,1\nb,x\nc,2,9\nd,-4\ne,5\n"


@pytest.fixture(autouse=True)
def rows(project):
    project.write("in.csv", ROWS)


def stored(project, config):
    with project.context(config) as pc:
        return {name: table.to_dict("list") for name, table in pc.execute().items()}


def test_bad_rows_are_stored_as_they_came_and_counted(project, caplog):
    config = """
        - good:
          - {read: in.csv, rejects: ragged}
          - {cast: {n: integer}, rejects: unreadable}
          - {check: [n > 0, k <> 'd'], rejects: negative}
          - {check: n < 99, rejects: none}
          - filter: k = 'a'
    """
    store = stored(project, config)
    assert store["good"] == {"k": ["a"], "n": [1]} and store["ragged"]["k"] == ["c"]
    assert store["unreadable"] == {"k": ["b"], "n": ["x"], "_error": ["'n' cannot become integer unchanged"]}
    assert store["negative"] == {"k": ["d"], "n": [-4], "_error": ["n > 0 is false; k <> 'd' is false"]}
    assert store["none"] == {"k": [], "n": [], "_error": []}
    assert [message.split(",")[0] for message in caplog.messages if "0 of" not in message] == [
        "read rejected 1 of 5 rows",
        "cast rejected 1 of 4 rows",
        "check rejected 1 of 3 rows",
    ]


def test_a_job_collects_the_rejects_of_all_its_steps(project):
    config = """
        - good: [{read: in.csv}, {cast: {n: integer}}, {check: n > 0}]
          rejects: bad
        - report: [{use: "context:bad"}, {select: [k, n]}]
    """
    assert stored(project, config)["report"] == {"k": ["c", "b", "d"], "n": ["2", "x", "-4"]}
    assert list(project.context(config).execute(jobs=["report"])) == ["bad", "good", "report"]


@pytest.mark.parametrize(
    ("rule", "limit", "says"),
    [("k = 'z'", "~", "every row"), ("k = 'a'", "2", "3 of 4 rows"), ("k <> 'a'", "20%", "max_rejects is 20%")],
)
def test_too_many_rejects_fail_before_anything_is_written(project, rule, limit, says):
    config = f"""
        - {{read: in.csv, rejects: ragged}}
        - {{check: {rule}, rejects: bad, max_rejects: {limit}}}
        - write: out.csv
    """
    error = project.failure(config)
    assert error.line == 3 and says in str(error) and len(error.rows) and not (project.folder / "out.csv").exists()


@pytest.mark.parametrize(
    ("step", "says"),
    [
        ("{limit: 1, rejects: bad}", "no rows to reject"),
        ("{check: n > 0, max_rejects: 1}", "goes with 'rejects'"),
        ("{check: n > 0, rejects: bad, max_rejects: few}", "a share such as 5%"),
        ("{check: n > 0, rejects: main}", "already a result"),
        ("{check: n > 0, reject: bad}", "Did you mean 'rejects'?"),
    ],
)
def test_faults(project, step, says):
    ((line, message),) = project.faults(f"- use: {{value: [{{n: 1}}]}}\n- {step}")
    assert line == 3 and says in message
