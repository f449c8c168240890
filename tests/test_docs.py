"""Runs the examples in the README and in every page under docs/.

Each page has a new working directory, with the files of `SAMPLES`. Its fenced blocks are taken in order:

- A block after a line that ends in a file's name and a colon, as "Save this as `a.csv`:" does, is saved as that file.
- `console`: each `$ ` line is run by bash, and must print the lines below it (standard output and error together).
  It must succeed, unless it ends in a comment such as `# status 2`.
- `python` is executed, and `pycon` is run as a doctest. A page's blocks share their variables.
- `yaml` is run: a whole config as it is; a list of steps after the jobs of `PREAMBLE`, with `orders` as its input.
  Only a `fail` step may fail.
- `sh` and `text` are not run. Any other kind of block fails the test, so that none is skipped by accident.

For a page in `SERVED`, a server of its directory runs on a free port, which takes the place of the usual one.

In shown output, `...` stands for any text, and the amount of white space does not matter.
"""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import indent

import pytest

from pipecfg import PipelineContext, StepError
from pipecfg.bind.registry import Registry
from pipecfg.strategies import STANDARD
from pipecfg.views import reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?:`(?P<file>[\w/-]+\.\w+)`:\n+)?^```(?P<kind>\w*)\n(?P<text>.*?)^```$", re.MULTILINE | re.DOTALL)
SERVED, USUAL_URL = ("server", "confinement"), "http://127.0.0.1:8080"
LENIENCE = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE

ORDERS = """\
id,customer_id,amount,country,status,ordered,price,discount
1,1,120.5,DE,paid,2024-01-15,120.5,0
2,2,8,FR,returned,2024-02-01,10,0.2
3,1,45,DE,paid,2024-03-09,50,0.1
"""
SAMPLES = {
    "largest.yaml": "environment: {n: 1}\npipeline:\n  - sort: amount desc\n  - limit: ${n}\n",
    **dict.fromkeys(["orders.csv", "data/orders.csv", "exports/january.csv"], ORDERS),
    "customers.csv": "id,name\n1,Early Bird\n2,Inkwell\n",
}
PREAMBLE = """\
environment: {since: 2024-01-01, countries: [DE, FR]}
resources: {shop: {type: database, url: "sqlite:///shop.db", models: {payments: {amount: float}}}}
pipeline:
  - customers: [read: customers.csv]
  - orders: [read: orders.csv]
  - example:
      - use: context:orders
"""


def name_of(page):
    return f"{page.parent.name}/{page.name}" if page.parent != ROOT else page.name


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def run_console(text):
    assert text.startswith("$ ")
    for example in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
        command, _, shown = example.partition("\n")
        done = subprocess.run(["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert doctest.OutputChecker().check_output(shown, done.stdout, LENIENCE), f"$ {command}\n{done.stdout}"
        status = re.search(r"# status (\d+)$", command)
        assert done.returncode == (int(status[1]) if status else 0), command


def run_pycon(text, variables):
    test = doctest.DocTestParser().get_doctest(text, variables, "example", None, 0)
    outcome = doctest.DocTestRunner(optionflags=LENIENCE).run(test, clear_globs=False)
    assert outcome.attempted and not outcome.failed, text
    variables.update(test.globs)


def run_yaml(text):
    is_config = re.search(r"^pipeline:", text, re.MULTILINE)
    save("example.yaml", text if is_config else PREAMBLE + indent(text, " " * 6))
    try:
        with PipelineContext("example.yaml") as pc:
            pc.execute()
    except StepError as error:
        if error.step != "fail":
            raise


def marks_of(page):
    is_slow = page.parent.name == "guide" or page.stem in SERVED
    return [pytest.mark.spark] * (page.stem == "spark") + [pytest.mark.slow] * is_slow


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPECFG_TOKEN", "the-token-of-the-docs")
    command = [sys.executable, "-m", "pipecfg", "serve", str(tmp_path), "--port=0", "--workers=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            first_line = server.stderr.readline()
            assert first_line.startswith("Serving "), first_line
            yield first_line.split()[-1]
        finally:
            server.terminate()
            server.communicate()


@pytest.mark.parametrize("page", [pytest.param(page, id=name_of(page), marks=marks_of(page)) for page in PAGES])
def test_examples(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # keeps the two streams in order
    for name, text in SAMPLES.items():
        save(name, text)
    variables = {"__name__": "__main__"}
    content = page.read_text(encoding="utf-8")
    if page.stem in SERVED:
        content = content.replace(USUAL_URL, request.getfixturevalue("server_url"))
    for file, kind, text in BLOCK.findall(content):
        if file:
            save(file, text)
        elif kind == "console":
            run_console(text)
        elif kind == "python":
            exec(text, variables)
        elif kind == "pycon":
            run_pycon(text, variables)
        elif kind == "yaml":
            run_yaml(text)
        else:
            assert kind in ("sh", "text"), f"what is to be done with this block?\n{text}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


def exists(target, anchor):
    return target.exists() and (target.suffix != ".md" or anchor in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text(encoding="utf-8")))
    assert [(path, anchor) for path, anchor in links if not exists(page.parent / (path or page.name), anchor)] == []


def test_pages_that_the_code_names_exist():
    """Covers messages, help, docstrings, starter files and the workbench. A link starts at docs/reference."""
    files = [
        file
        for folder in ("pipecfg", "demo", "configs")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".js", ".html", ".yaml", ".md", ".sql", ".sh", ".c", ".h")
    ]
    named = [
        (file, ROOT / ("docs/reference" if link else "") / path, anchor)
        for file in files
        for link, path, anchor in re.findall(r"(\]\()?([\w./-]+\.md)\b#?([\w-]*)", file.read_text(encoding="utf-8"))
    ]
    assert named
    assert [(file, page, anchor) for file, page, anchor in named if not exists(page, anchor)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_reference_is_up_to_date():
    written = (ROOT / "docs/reference/strategies.md").read_text(encoding="utf-8")
    assert written == reference.markdown_page(Registry()), "run `make docs`"


@pytest.mark.parametrize("name", STANDARD)
def test_each_standard_strategy_has_an_example(name):
    examples = [text for _, kind, text in BLOCK.findall(reference.markdown_section(Registry()[name])) if kind == "yaml"]
    assert re.search(rf"^- {name}\b", "".join(examples), re.MULTILINE)
