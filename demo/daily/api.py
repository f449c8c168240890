"""The hire's API of members, which gives two on a page."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

PAGE = 2


class Api(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.members = f"http://127.0.0.1:{self.server_port}", {}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        changed = [each for each in self.server.members.values() if each["changed"] >= query["changed_since"]]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"members": changed[int(query.get("offset", 0)) :][:PAGE]}).encode())

    def log_message(self, *arguments):
        pass
