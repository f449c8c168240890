import gc
import gzip
import tempfile
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from pipecfg.errors import DataError, UsageError
from pipecfg.io import files, urls
from pipecfg.io.read import ReadOptions, is_url, open_files


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            name = self.path[1:].partition(".")[0]
            if name == "silent":
                over.wait()
                return
            body = gzip.compress(b"n\n1\n2\n") if ".gz" in self.path else b"n\n1\n2\n"
            self.send_response(int(name) if name.isdigit() else 200)
            self.send_header("Content-Length", str(len(body) + (name == "short")))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        running.asked, running.host = asked, f"127.0.0.1:{running.server_port}"
        yield running
        over.set()
        running.shutdown()


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_one_download_with_the_query_as_it_is(server, collect, tmp_path, any_size, name):
    source = open_files(f"http://ann:sesame@{server.host}/{name}?sig=a%2Fb.json", tmp_path, ReadOptions(source="file"))
    label = f"http://{server.host}/{name}"
    assert collect(source).rows() == collect(source).rows() == [(1, label), (2, label)]
    assert (source.label, server.asked) == (label, [(f"/{name}?sig=a%2Fb.json", "Basic YW5uOnNlc2FtZQ==")])


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("404.csv", "not found"),
        ("403.csv", "403"),
        ("short.csv", "cut short"),
        ("silent.csv", "no answer"),
        ("a", "format"),
    ],
)
def test_a_failure_shows_no_secret(server, tmp_path, monkeypatch, name, problem):
    monkeypatch.setattr(urls, "TIMEOUT", 0.2 if name == "silent.csv" else 60)
    url = f"http://ann:sesame@{server.host}/{name}?token=sesame"
    with pytest.raises((DataError, UsageError), match=problem) as caught:
        open_files(url, tmp_path, ReadOptions())
    assert "sesame" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("pattern", ["", "/", "/*", "/**/*.csv", "/y=?/*.csv"])
def test_folders_and_globs(collect, tmp_path, pattern):
    top = f"memory://{tmp_path.name}"
    contents = {"y=2/b.csv": b"n\n2\n", "y=1/a.csv": b"n\n1\n", "_SUCCESS": b"", ".old/a.csv": b"n\n9\n"}
    fsspec.filesystem("memory").pipe({f"{top}/{name}": content for name, content in contents.items()})
    rows = collect(open_files(top + pattern, tmp_path, ReadOptions(source="file"))).rows()
    assert rows == [(1, 1, f"{top}/y=1/a.csv"), (2, 2, f"{top}/y=2/b.csv")]


def test_a_large_download_leaves_nothing_behind(collect, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("n\n1\n")
    (spare := tmp_path / "spare").mkdir()
    monkeypatch.setattr(files, "MAX_HELD_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(spare))
    source = open_files(f"file://{tmp_path}/a.csv", tmp_path, ReadOptions())
    assert collect(source).rows() == [(1,)] and list(spare.iterdir())
    del source
    gc.collect()
    assert not list(spare.iterdir())


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    from fsspec.registry import known_implementations

    monkeypatch.setitem(known_implementations, "far", {"class": "no_such_module.System", "err": "Install farfs"})
    for url, message in [("far://a/b.csv", "Install farfs"), ("htps://a/b", "https"), ("memory://none.csv", "no file")]:
        with pytest.raises((DataError, UsageError), match=message):
            open_files(url, tmp_path, ReadOptions())


def test_a_path_is_no_url():
    assert is_url("s3://a/b.csv") and not any(map(is_url, ["a.csv", "C://a.csv", "d/http://a"]))
