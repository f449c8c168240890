import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def snapshot(folder):
    """Everything in a folder but the config, with each file's bytes and times."""
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_ctime_ns)
        for path in folder.rglob("*")
        if path.name != "p.yaml"
    }


@pytest.fixture
def diff(project):
    """Return the diff of a config, having made sure that it changed no file."""

    def diff(config, *functions, **options):
        pc, before = project.context(config, *functions), snapshot(project.folder)
        found = pc.diff(**options)
        assert snapshot(project.folder) == before
        return found

    return diff


def counts(found):
    return {target.target: (target.added, target.removed, target.changed) for target in found}


@pytest.fixture
def api():
    """A server whose reply counts the requests so far."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.methods.append(self.command)
            body = json.dumps([{"id": 1, "calls": len(server.methods)}]).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.methods, server.url = [], f"http://127.0.0.1:{server.server_port}/rows"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
