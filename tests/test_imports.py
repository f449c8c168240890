import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("pipecfg", cache_dir=None)
    upstream = {module: graph.find_upstream_modules(module) for module in graph.modules}
    assert [(one, other) for one in upstream for other in upstream[one] if one in upstream[other]] == []


def modules_of_a_run(project):
    script = "import sys; from pipecfg.cli import main; main(standalone_mode=False); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "run", project.config], capture_output=True, text=True)
    loaded = set(done.stdout.split())
    assert "pipecfg.run.steps" in loaded, done.stderr
    return loaded


def test_a_run_of_one_function_loads_nothing_that_it_does_not_need(project):
    project.write("steps.py", "def one():\n    return 1")
    project.write("p.yaml", "strategies: [steps.py]\npipeline:\n  - one")
    loaded = modules_of_a_run(project)
    assert not loaded & {"asyncio", "jinja2", "polars", "pydantic", "ruamel.yaml", "pipecfg.spec.flow"}
    assert not loaded & {f"pipecfg.run.{name}" for name in ("failures", "flow", "loops", "records", "settings")}


def test_steps_without_sql_load_neither_its_parser_nor_workbooks(project):
    project.write("in.csv", "a,b\n1,2\n")
    project.write("p.yaml", "pipeline:\n  - read: in.csv\n  - select: a")
    assert not modules_of_a_run(project) & {"sqlglot", "duckdb", "pipecfg.formats.excel", "pipecfg.formats.charts"}


def test_no_folder_imports_one_that_imports_it_back():
    """A folder's own modules and each of its subfolders count apart. At the top, so does each module."""
    graph = grimp.build_graph("pipecfg", cache_dir=None)

    def folder(module):
        return module if graph.find_children(module) or module.count(".") < 2 else module.rpartition(".")[0]

    imports = defaultdict(set)
    for module in graph.modules:
        imports[folder(module)] |= set(map(folder, graph.find_modules_directly_imported_by(module))) - {folder(module)}
    order = list(TopologicalSorter(imports).static_order())  # which raises if there is a circle, and names it
    assert order.index("pipecfg.storage") < order.index("pipecfg.formats") < order.index("pipecfg.write")
