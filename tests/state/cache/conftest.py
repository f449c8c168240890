import os
from collections import namedtuple

import pytest

from pipecfg.bind.values import to_user

Run = namedtuple("Run", "result store hits reasons")


@pytest.fixture(autouse=True)
def own_home(monkeypatch):
    monkeypatch.delenv("PIPECFG_HOME", raising=False)


@pytest.fixture
def run(project):
    def run(config, *functions, input=None, **options):
        events = []
        with project.context(config, *functions, **options) as pc:
            pc.hook(type("Listener", (), {"on_cache": staticmethod(events.append)}))
            store = pc.execute(input)
            hits = [each.step for each in events if each.hit]
            return Run(to_user(pc.last_result), store, hits, "\n".join(each.reason for each in events if not each.hit))

    return run


@pytest.fixture
def edit(project):
    def edit(name, old, new):
        """Keeps the file's time."""
        path = project.folder / name
        status, text = path.stat(), path.read_text()
        assert old in text
        path.write_text(text.replace(old, new, 1))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    return edit
