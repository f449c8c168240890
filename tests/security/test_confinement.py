import os
import pickle
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import polars as pl
import pytest
from sqlalchemy import text

from pipecfg import ConfigError, PipelineContext, StepError
from pipecfg.content import Content
from pipecfg.errors import Refused
from pipecfg.security.confinement import Confinement, confine_saved_configs, confined, guard
from pipecfg.security.confinement.paths import upload_path
from pipecfg.security.confinement.rules import with_grants

CANARY = "canary91827"
STEPS = """
from pathlib import Path

def by_path(*, file: Path):
    return file.read_text()

def by_text(*, file):
    return open(file).read()

def by_input(file):
    return open(file).read()

def echo(*, value):
    return value

def a_path():
    return Path("in.csv")
"""


@pytest.fixture(autouse=True)
def outside(project, tmp_path, monkeypatch):
    """A folder beside the served one, which the links in that one lead to."""
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret.csv").write_text(f"{CANARY}\n1\n")
    (outside / "other.yaml").write_text(f"pipeline:\n  - use: {CANARY}\n")
    (outside / "tools.py").write_text(f"def tool():\n    return '{CANARY}'\n")
    with closing(sqlite3.connect(outside / "secret.db")) as database:
        database.executescript(f"create table t (a); insert into t values ('{CANARY}')")
    with closing(sqlite3.connect(project.folder / "shop.db")) as database:
        database.executescript("create table t (n); insert into t values (1)")
    for name in (".env", ".git/config.csv", ".pipecfg/kept.csv", "home/kept.csv"):
        project.write(name, f"{CANARY}\n1\n")
    for name in ("in.csv", "data/a.csv", "linked/a.csv"):
        project.write(name, "n\n1\n")
    project.write("steps.py", STEPS)
    links = {"link.csv": outside / "secret.csv", "linked/deep": outside, "tools.py": outside / "tools.py"}
    for name, target in {**links, "code.txt": "steps.py", "loop": "loop", "same.csv": "in.csv"}.items():
        (project.folder / name).symlink_to(target)
    monkeypatch.setenv("PRIVATE", CANARY)
    monkeypatch.setenv("HOME", str(outside))
    monkeypatch.setenv("PIPECFG_HOME", str(project.folder / "home"))
    monkeypatch.chdir(project.folder)
    return outside


@pytest.fixture
def site():
    """Answers /hop?URL with a redirect, /page?URL with a next link, and anything else with a table."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, target = self.path.partition("?")
            asked.append(path)
            body = b'[{"n": 1}]'
            self.send_response(302 if "hop" in path else 200)
            self.send_header(*(("Location", target) if "hop" in path else ("Link", f'<{target}>; rel="next"')))
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", asked
        yield server
        server.shutdown()


def result(project, config, *functions, **allowed):
    with confined(Confinement(project.folder, **allowed)):
        value = project.result(config, *functions)
        return value.to_dict("records") if hasattr(value, "to_dict") else value


def refusal(project, config, *functions, kind=(ConfigError, StepError), **allowed):
    with pytest.raises(kind) as caught:
        result(project, config, *functions, **allowed)
    assert caught.value.refused, caught.value
    assert CANARY not in str(caught.value)
    return str(caught.value)


def later(value):
    """Steps after which `${previous.it}` is this value, which checking cannot tell."""
    return f"- use: {{value: {{it: '{value}'}}}}\n- stop:\n  when: false\n- same\n"


def same(input=None):
    return input


BARRED = [
    *("../outside/secret.csv", "OUT/secret.csv", "~/secret.csv", "data/../../outside/secret.csv", "../outside"),
    *("link.csv", "linked/deep/secret.csv", "linked/deep/../outside/secret.csv", "loop/../link.csv"),
    *("linked", "l*.csv", "linked/*/secret.csv", "linked/*/absent.csv", "linked/**/*.csv", "../*/secret.csv"),
    *("*/../../outside/secret.csv", "../outside/../project/in.csv", "../outside/absent.csv", "/"),
    *(".env", ".git/config.csv", ".pipecfg/kept.csv", ".p*/*.csv", "home/kept.csv", "h*/*.csv"),
    *("file://OUT/secret.csv", "simplecache::file://OUT/secret.csv", "local://OUT/secret.csv"),
]


@pytest.mark.parametrize("step", ["read", "load"])
@pytest.mark.parametrize("path", BARRED)
def test_nothing_outside_or_hidden_is_read(project, outside, step, path):
    path = path.replace("OUT", str(outside))
    refusal(project, f"- {step}: '{path}'", kind=ConfigError)
    refusal(project, f"{later(path)}- {step}: ${{previous.it}}", same, kind=StepError)


@pytest.mark.parametrize("path", ["in.csv", "same.csv", "data", "data/*.csv", "data/**/*.csv", "data/../in.csv", "IN"])
def test_what_is_inside_is_read(project, path):
    assert result(project, f"- read: '{path.replace('IN', str(project.folder / 'in.csv'))}'") == [{"n": 1}]


def test_a_refusal_is_the_same_whether_the_file_exists(project):
    there, absent = (refusal(project, f"- read: linked/deep/{name}.csv") for name in ("secret", "absent"))
    assert there.replace("secret", "absent") == absent


@pytest.mark.parametrize("step", ["read: linked/dep/secret.csv", "run_pipeline: env", "run_pipeline: ."])
def test_no_suggestion_names_what_is_out_of_bounds(project, step):
    with confined(Confinement(project.folder)):
        [(_, message)] = project.faults(f"- {step}")
    assert "Did you mean" not in message


WRITERS = [
    "- read: in.csv\n- write: {path: 'PATH', format: csv}",
    "- read: in.csv\n- write: {path: 'PATH', format: csv, partition_by: n}",
    "- a: [read: in.csv]\n- b: [write: {path: 'PATH', format: excel, sheets: {a: 'context:a'}}]",
    "- read: in.csv\n- write: {database: 'sqlite:///PATH', table: t}",
    "- save: {input: text, path: 'PATH'}",
]
UNWRITABLE = [
    *("../outside/new.csv", "OUT/new.csv", "~/new.csv", "link.csv", "linked/deep/new.csv", "loop/../link.csv"),
    *(".env", ".git/hooks/x", "home/new.csv", "code.txt", "new.py", "NEW.PY", "new.py.", "a.pyc", "a.pth", "a.so.1"),
    *("a.yaml", "a.YML", "a.pkl", "a.dist-info/entry_points.txt", "__pycache__/a"),
]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("path", UNWRITABLE)
def test_nothing_outside_and_no_code_is_written(project, outside, tmp_path, writer, path):
    before = sorted([*tmp_path.rglob("*"), project.config])
    refusal(project, writer.replace("PATH", path.replace("OUT", str(outside))), kind=ConfigError)
    assert sorted(tmp_path.rglob("*")) == before


def test_other_ways_to_write(project, outside):
    refusal(project, f"- read: in.csv\n- write: file://{outside}/new.csv")
    refusal(project, "- read: in.csv\n- plot: {path: ../outside/new.png, x: n, y: n}")
    refusal(project, f"{later('new.py')}- save: {{input: text, path: '${{previous.it}}'}}", same, kind=StepError)
    project.write("nightly", "").chmod(0o755)
    assert "is a program" in refusal(project, "- save: {input: text, path: nightly}")


@pytest.mark.parametrize("name", ["b.py", ".hidden", "sub/b.yaml"])
def test_the_names_in_a_collection_are_judged_before_any_is_saved(project, name):
    def files():
        return [Content("a.txt", "a"), Content(name, "b")]

    refusal(project, "- files\n- save: out/", files)
    assert not (project.folder / "out").exists()


def test_ordinary_writes_work(project):
    config = """
    - read: in.csv
    - write: out/a.csv
    - write: {path: out/parts, partition_by: n}
    - write: {database: "sqlite:///shop.db", table: t, mode: replace}
    - load: data
    - save: copies/
    - read: {database: "sqlite:///shop.db", table: t}
    """
    assert result(project, config) == [{"n": 1}]
    assert project.read("out/a.csv") == project.read("copies/a.csv") == "n\n1\n"


@pytest.mark.parametrize("step", ["by_path: {file: 'PATH'}", "by_text: {file: 'PATH'}", "echo: {value: [a: 'PATH']}"])
@pytest.mark.parametrize("path", ["../outside/secret.csv", "/absent", "~/secret.csv", "link.csv", ".env", "new.py"])
def test_a_users_function_is_given_no_such_path(project, step, path):
    refusal(project, f"strategies: [steps.py]\npipeline:\n- {step.replace('PATH', path)}", kind=ConfigError)


def test_nor_as_its_input_or_from_the_working_directory(project, outside, monkeypatch):
    refusal(project, "strategies: [steps.py]\npipeline:\n- use: link.csv\n- by_input")
    monkeypatch.chdir(outside)
    refusal(project, "strategies: [steps.py]\npipeline:\n- by_text: {file: secret.csv}")


@pytest.mark.parametrize("words", ["in.csv", ".csv", "and/or", "Wait...", "~5 kg", "x" * 5000])
def test_ordinary_text_reaches_a_function(project, words):
    assert result(project, f"strategies: [steps]\npipeline:\n- echo: {{value: '{words}'}}") == words


@pytest.mark.parametrize(
    "module",
    ["os", "os.path", "polars", "pipecfg.cli", "__main__", "../outside/tools.py", "tools", "tools.py", "pack.far"],
)
def test_only_the_folders_own_modules_are_imported(project, outside, module):
    project.write("pack/__init__.py", "")
    (project.folder / "pack/far.py").symlink_to(outside / "tools.py")
    refusal(project, f"strategies: [{module}]\npipeline:\n- use: 1")


@pytest.mark.parametrize("module", ["pack.near", "plain.near", "pack/near.py"])
def test_packages_in_the_folder_are_its_own(project, module):
    for name in ("pack/__init__.py", "pack/near.py", "plain/near.py"):
        project.write(name, "def one():\n    return 1\n")
    config = f"strategies: [{module}]\npipeline:\n- one"
    assert result(project, config) == 1
    refusal(project, config, code=False)


def test_a_refused_module_does_not_put_its_folder_on_the_path(project, outside):
    (outside / "neighbour.py").write_text("open('planted', 'w')")
    project.write("mine.py", "import neighbour")
    refusal(project, "strategies: [../outside/tools.py, mine.py]\npipeline:\n- use: 1")
    assert not os.path.exists("planted")


def test_an_installed_packages_strategy_is_refused(project, outside, monkeypatch):
    (outside / "extra-1.dist-info").mkdir()
    (outside / "extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1\n")
    (outside / "extra-1.dist-info/entry_points.txt").write_text("[pipecfg.strategies]\nwhere = os:getcwd\n")
    monkeypatch.syspath_prepend(outside)
    assert project.result("- where") == os.getcwd()
    refusal(project, "- where")


@pytest.mark.parametrize(
    "url",
    [
        *("sqlite:///../outside/secret.db", "sqlite:///OUT/secret.db", "sqlite:///~/secret.db"),
        *("sqlite:///file:OUT/secret.db?uri=true", "sqlite:///shop.db?vfs=unix-none", "oracle:///a.db"),
        *("duckdb:///../outside/secret.db", "duckdb:///OUT/a.db", "duckdb:///a.db?enable_external_access=true"),
        *("sqlite:///linked/deep/secret.db", "postgresql:///shop?host=OUT"),
    ],
)
def test_no_other_database_is_opened(project, outside, url):
    url = url.replace("OUT", str(outside))
    refusal(project, f"- read: {{database: '{url}', table: t}}", kind=ConfigError)
    refusal(project, f"resources: {{db: {{type: database, url: '{url}'}}}}\npipeline:\n- use: 1", kind=ConfigError)


def test_an_allowed_database_is_opened(project, outside):
    url = f"sqlite:///{outside}/secret.db"
    assert result(project, f"- read: {{database: '{url}', table: t}}", databases=(url,)) == [{"a": CANARY}]


@pytest.mark.parametrize(
    "statement",
    [
        *("attach '../outside/secret.db' as s", "attach '../outside/' || 'new.db' as s", "vacuum into 'new.py'"),
        *("select load_extension('absent')", "pragma temp_store_directory = '../outside'"),
    ],
)
def test_sqlite_reaches_no_other_file(project, statement):
    def own_sql(*, db, sql):
        with db.engine.connect() as connection:
            connection.execute(text(statement))

    resource = "resources: {db: {type: database, url: 'sqlite:///shop.db'}}\npipeline:\n"
    refusal(project, resource + "- own_sql: {db: 'resource:db', sql: 1}", own_sql)
    if "vacuum" not in statement:  # which cannot run in the transaction of a read
        refusal(project, f'- read: {{database: "sqlite:///shop.db", query: "{statement}"}}')


@pytest.mark.parametrize(
    "steps", ["- use: resource:db\n- use: ${previous.resource.engine}", "- a_path\n- use: ${previous.open()}"]
)
def test_an_expression_uses_no_method_of_an_object(project, steps):
    start = "strategies: [steps.py]\nresources: {db: {type: database, url: 'sqlite:///shop.db'}}\npipeline:\n"
    refusal(project, start + steps)
    assert result(project, start + "- load: in.csv\n- use: ${previous.name.upper() ~ (today.year > 0)}")[:6] == "IN.CSV"


@pytest.mark.parametrize("call", ["getenv('PRIVATE')", "secret('PRI' ~ 'VATE')", "getenv('ABSENT', 1)"])
def test_variables_must_be_allowed(project, call):
    refusal(project, f"- use: ${{{call}}}")
    assert result(project, f"- use: ${{{call}}}", variables=frozenset({"PRIVATE", "ABSENT"})) in (CANARY, 1)


def test_history_does_not_confirm_a_guess_at_a_variable(project):
    from pipecfg.security.redaction import Secrets
    from pipecfg.state.history.masking import HistoryMask

    with confined(Confinement(project.folder)):
        assert HistoryMask(Secrets(), "# secret('PRIVATE')", {})(CANARY) == CANARY


@pytest.mark.parametrize("step", ["read", "request"])
def test_urls_must_be_allowed_and_so_must_their_redirects(project, site, step):
    allowed = (f"{site.url}/open",)
    refusal(project, f"- {step}: {site.url}/open/a.json", kind=ConfigError)
    assert result(project, f"- {step}: {site.url}/open/a.json", urls=allowed) == [{"n": 1}]
    assert result(project, f"- {step}: {site.url}/open/hop.json?/open/a.json&a=b", urls=allowed) == [{"n": 1}]
    refusal(project, f"- {step}: {site.url}/open/hop.json?/closed/a.json&a=b", urls=allowed)
    refusal(project, f"- request: {{url: '{site.url}/open/page?/closed', records: .}}", urls=allowed)
    assert all(path.startswith("/open/") for path in site.asked)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        *((url, True) for url in ("https://a.test/v1", "HTTPS://A.test:443/v1/x?y=..", "s3://bucket/in/*.csv")),
        *((f"https://a.test{rest}", False) for rest in (".b.test/v1", "@b.test/v1", ":8/v1", "/v10", "/", "/v1%2Fx")),
        *((f"https://a.test/v1/{rest}", False) for rest in ("../x", "%2e%2E/x", "..%2fx", "..;/x", "..\\x", ".\t./x")),
        *((url, False) for url in ("http://a.test/v1", "https://b.test\\@a.test/v1", "s3://bucket/in?/a", "http://[")),
        *((url, False) for url in ("s3://bucket/in/a::file:///a", "s3://other@bucket/in/a")),
    ],
)
def test_prefixes_are_compared_by_origin_and_segment(project, url, allowed):
    with confined(Confinement(project.folder, urls=("https://a.test/v1/", "s3://bucket/in"))):
        if allowed:
            assert guard().url(url) is None
        else:
            with pytest.raises(Refused):
                guard().url(url)


def test_uploads_are_read_by_name_and_by_their_own_run_only(project):
    uploads = project.folder / "home/uploads/1"
    project.write(upload_path(Confinement(project.folder, uploads), "in.csv"), "n\n7\n")
    (uploads / "posted.db").write_bytes((project.folder / "shop.db").read_bytes())
    project.write(uploads / "posted.py", "")
    assert result(project, "- read: in.csv", uploads=uploads) == [{"n": 7}]
    assert result(project, "- load: in.csv", uploads=uploads).data == b"n\n7\n"
    assert result(project, "- read: {database: 'sqlite:///posted.db', table: t}", uploads=uploads) == [{"n": 1}]
    assert result(project, "strategies: [steps]\npipeline:\n- by_path: {file: in.csv}", uploads=uploads) == "n\n7\n"
    refusal(project, "- read: in.csv\n- write: in.csv", uploads=uploads)
    refusal(project, f"strategies: [{uploads}/posted.py]\npipeline:\n- use: 1", uploads=uploads)
    refusal(project, f"- read: {uploads}/in.csv", uploads=uploads.with_name("2"))


@pytest.mark.parametrize("name", ["", "../a", "/a", "a/../../b", "a\\b", "C:a", "~/a", ".env", "a.PY", "a.yaml", "a\0"])
def test_an_uploads_name_is_plain(project, name):
    with pytest.raises(Refused):
        upload_path(Confinement(project.folder, Path("uploads")), name)


def test_a_nested_config_is_inside_and_confined(project):
    project.write("child.yaml", "pipeline:\n  - read: link.csv\n")
    refusal(project, "- run_pipeline: ../outside/other.yaml")
    refusal(project, "- run_pipeline: child.yaml", kind=ConfigError)
    refusal(project, f"{later('child.yaml')}- run_pipeline: ${{previous.it}}", same, kind=StepError)


@pytest.mark.parametrize(("child", "trusted"), [("own.yaml", True), ("saved.yaml", False), ("writable.json", False)])
def test_a_trusted_config_lends_no_trust_to_one_from_http(project, child, trusted):
    project.write(child, '{"pipeline": [{"use": "${getenv(\'PRIVATE\')}"}]}')
    config = f"- run_pipeline: {child}\n- use: ${{previous ~ getenv('PRIVATE')}}"
    with confine_saved_configs(lambda config: config.document.file.endswith("saved.yaml"), Confinement(project.folder)):
        if trusted:
            assert project.result(config) == CANARY * 2
        else:
            with pytest.raises(ConfigError) as caught:
                project.result(config)
            assert caught.value.refused


def test_a_confined_child_confines_its_own_threads_but_no_sibling(project):
    project.write("own.yaml", "pipeline: [meet, {use: \"${getenv('PRIVATE')}\"}, {meet: {}}]")
    project.write("saved.yaml", "pipeline: [meet, is_confined, meet]")
    both = threading.Barrier(2, timeout=30)

    def meet(value=None):
        both.wait()
        return value

    def is_confined():
        with ThreadPoolExecutor(1) as pool:
            on_own_thread = pool.submit(lambda: guard().confines).result()
        on_polars = pl.LazyFrame({"n": [1]}).map_batches(lambda rows: rows * int(guard().confines))
        return [guard().confines, on_own_thread, bool(on_polars.collect(engine="streaming").item())]

    config = "- run_pipeline: ${item}.yaml\n  foreach: [own, saved]\n  parallel: 2"
    with confine_saved_configs(lambda config: config.document.file.endswith("saved.yaml"), Confinement(project.folder)):
        assert project.result(config, meet, is_confined) == [CANARY, [True, True, True]]


def test_a_thread_that_outlives_a_confined_run_stays_confined(project):
    with ThreadPoolExecutor(1) as pool:
        with confined(Confinement(project.folder)):
            pool.submit(int).result()
        assert pool.submit(lambda: guard().confines).result()
    assert not guard().confines


def test_one_block_that_ends_frees_no_other(project):
    first, second = (confined(Confinement(project.folder)) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert guard().confines
    assert not guard().confines


def test_the_cache_of_a_trusted_run_is_not_used(project):
    config = f"{later('link.csv')}- read: ${{previous.it}}\n  cache: true"
    assert CANARY in project.result(config, same)
    refusal(project, config, same)


OPERATORS = """
strategies: [../outside/tools.py]
environment: {file: in.csv, name: PRIVATE, out: out.csv, send: false, url: SITE/a.json}
pipeline:
  - own:
      - read: ../outside/*.csv
      - write: ../outside/copy/a.csv
      - read: {database: "sqlite:///../outside/secret.db", table: t}
      - load: ../outside/secret.csv
      - save: ../outside/saved/
      - tool
      - request: {url: "SITE/${previous}", headers: {key: "${secret('KEY')}"}}
      - save: {input: sent, path: ../outside/sent.txt}
        when: send
  - given:
      - use: ${getenv(name)}
      - request: ${url}
      - read: ${file}
      - write: ${out}
"""


@pytest.fixture
def operators(project, site, monkeypatch):
    monkeypatch.setenv("KEY", "sesame")

    def run(**environment):
        pc = project.context(OPERATORS.replace("SITE", site.url), environment=environment)
        with confined(pickle.loads(pickle.dumps(with_grants(Confinement(project.folder), pc)))):
            return PipelineContext(project.config, environment=environment).execute()

    return run


def test_an_operators_config_keeps_what_it_names_itself(operators, outside):
    assert operators(file="data/a.csv", send=True)["given"].to_dict("records") == [{"n": 1}]
    assert all((outside / name).exists() for name in ("copy/a.csv", "saved/secret.csv", "sent.txt"))


@pytest.mark.parametrize(
    "values",
    [
        *({"file": "../outside/other.yaml"}, {"file": "../outside"}, {"file": ".env"}, {"name": "HOME"}),
        *({"out": "../outside/new.csv"}, {"out": "../outside/saved/a.py"}, {"url": "file:///a"}),
    ],
)
def test_but_what_http_changed_is_judged(operators, values):
    with pytest.raises(ConfigError) as caught:
        operators(**values)
    assert caught.value.refused


def test_other_faults_are_no_refusals_and_nothing_is_confined_afterwards(project):
    with pytest.raises(ConfigError) as caught:
        result(project, "- read: absent.csv")
    assert not caught.value.refused
    assert CANARY in project.result("- read: link.csv")
