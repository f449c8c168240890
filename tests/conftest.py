import json
import os
from pathlib import Path
from textwrap import dedent

import pytest
from click.testing import CliRunner

from pipecfg import ConfigError, PipelineContext, StepError
from pipecfg.cli import main
from pipecfg.engines import to_install


class Project:
    """A folder with a config, `p.yaml`, which is never the working directory."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.config = folder / "p.yaml"

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(dedent(text).lstrip("\n").encode())
        return path

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def context(self, config, *functions, **options):
        """`config` is a whole file, or just the entries of its `pipeline`, which then start on line 2."""
        config = dedent(config).lstrip("\n")
        self.write("p.yaml", f"pipeline:\n{config}" if config.startswith("-") else config)
        pc = PipelineContext(self.config, **options)
        for function in functions:
            pc.register(function)
        return pc

    def result(self, config, *functions, input=None, **options):
        """The last job's result."""
        with self.context(config, *functions, **options) as pc:
            store = pc.execute(input)
        return store[list(store)[-1]]

    def faults(self, config, *functions, **options):
        with self.context(config, *functions, **options) as pc, pytest.raises(ConfigError) as caught:
            pc.check()
        return [(fault.line, fault.message) for fault in caught.value.faults]

    def failure(self, config, *functions, **options):
        with self.context(config, *functions, **options) as pc, pytest.raises(StepError) as caught:
            pc.execute()
        return caught.value

    def command(self, name, config, *arguments):
        self.context(config)
        return CliRunner().invoke(main, [name, str(self.config), *arguments], catch_exceptions=False)

    def json(self, config, *arguments):
        """The last job's result as `--format json` prints it, which shows types plainly."""
        done = self.command("run", config, "--format", "json", *arguments)
        assert done.exit_code == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def spark():
    """The one Spark session, which ends with the process."""
    if advice := to_install("spark"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(advice)
    from pipecfg.engines.spark import session

    with pytest.MonkeyPatch.context() as patch:  # queries this small never repay the optimising compiler
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:+UseSerialGC")
        return session.spark()


@pytest.fixture(autouse=True)
def _spark_where_marked(request):
    if request.node.get_closest_marker("spark"):
        request.getfixturevalue("spark")


@pytest.fixture(params=["polars", pytest.param("spark", marks=pytest.mark.spark)])
def engine(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "spark" in getattr(item, "fixturenames", ()):
            item.add_marker("spark")
        if item.get_closest_marker("spark") and "sql" in item.path.parent.parts[-2:]:
            item.add_marker("slow")
