"""Runs the guide's recipe for an OAuth API with child records, against a stand-in on loopback."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import duckdb
import pytest

from tests.strategies.web_server import reply

RECIPES = (Path(__file__).parents[2] / "docs/guide/recipes.md").read_text(encoding="utf-8")
RECIPE = re.search(r"`api.yaml`:\n+```yaml\n(.*?)```", RECIPES, re.DOTALL)[1]


def order(number, day, *parts):
    return {"id": number, "updated_at": f"2025-03-{day:02}T09:00:00Z", "lines": [{"part": part} for part in parts]}


@pytest.mark.slow
def test_later_nights_fetch_only_what_has_changed(project, serve, monkeypatch):
    orders = {1: order(1, 1, "chain", "tube"), 2: order(2, 2, "bell"), 3: order(3, 3, "tyre")}
    payments = {1: [{"id": 10, "order_id": 1}], 2: [], 3: [{"id": 30, "order_id": 3}]}

    def api(seen):
        path = urlsplit(seen.path).path
        if path == "/oauth/token":
            return reply({"access_token": "issued", "expires_in": 3600})
        if seen.head["authorization"] != "Bearer issued":
            return reply(status=401)
        if path != "/orders":
            return reply({"data": payments[int(path.split("/")[2])]})
        found = [row for row in orders.values() if row["updated_at"][:10] >= seen.query["updated_since"][:10]]
        start = int(seen.query.get("after", 0))
        return reply({"data": found[start : start + 2], "next_cursor": start + 2 if found[start + 2 :] else None})

    def night():
        """Run the recipe, and return the orders whose payments it asked for."""
        server.seen.clear()
        project.result(RECIPE, environment={"api": server.url})
        return sorted(int(seen.path.split("/")[2]) for seen in server.seen if seen.path.endswith("/payments"))

    def rows(query):
        with duckdb.connect(project.folder / "shop.duckdb") as warehouse:
            return warehouse.sql(f"{query} order by all").fetchall()

    monkeypatch.setenv("CLIENT_SECRET", "the-key")
    server = serve(api)
    assert night() == [1, 2, 3]
    assert rows("from order_lines") == [(1, "chain"), (1, "tube"), (2, "bell"), (3, "tyre")]

    orders[1] = order(1, 4, "chain")
    payments[1].append({"id": 11, "order_id": 1})
    assert night() == [1]
    assert night() == []

    orders[4], payments[4] = order(4, 5, "lamp"), []
    assert night() == [4]
    assert night() == []
    assert rows("from order_lines") == [(1, "chain"), (2, "bell"), (3, "tyre"), (4, "lamp")]
    assert rows("from payments") == [(10, 1), (11, 1), (30, 3)]
