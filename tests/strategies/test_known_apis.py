"""Loads stand-ins of five widely used APIs, which page and authenticate as their documents say.

The steps are those that docs/reference/web.md shows, pointed at the stand-in.
"""

import json
import re
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from tests.strategies.web_server import reply

ROWS = [{"id": f"row_{number}"} for number in range(5)]
DOCS = (Path(__file__).parents[2] / "docs/reference/web.md").read_text(encoding="utf-8")


def after(row_id):
    """Return the two rows after this one, and whether more follow."""
    start = int(row_id.removeprefix("row_")) + 1 if row_id else 0
    return ROWS[start : start + 2], start + 2 < len(ROWS)


def github(seen):
    if seen.head["authorization"] != "Bearer the-key":
        return reply({"message": "Bad credentials"}, 401)
    number = int(seen.query.get("page", 1))
    links = {"prev": number - 1, "next": number + 1, "last": 3} if number < 3 else {"prev": 2, "first": 1}
    url = f"http://{seen.head['host']}/repositories/1/issues?per_page=2&page="
    header = ", ".join(f'<{url}{page}>; rel="{rel}"' for rel, page in links.items() if page)
    return reply(ROWS[number * 2 - 2 :][:2], Link=header)


def stripe(seen):
    if seen.head["authorization"] != "Bearer the-key":
        return reply({"error": {"type": "invalid_request_error"}}, 401)
    rows, has_more = after(seen.query.get("starting_after"))
    return reply({"object": "list", "url": "/v1/charges", "has_more": has_more, "data": rows})


def graph(seen):
    if seen.method == "POST":
        is_right = dict(parse_qsl(seen.body.decode()))["scope"].endswith("/.default") and seen.head["authorization"]
        return reply({"token_type": "Bearer", "expires_in": 3599, "access_token": "issued"}, 200 if is_right else 400)
    if seen.head["authorization"] != "Bearer issued":
        return reply({"error": {"code": "InvalidAuthenticationToken"}}, 401)
    rows, has_more = after(seen.query.get("$skiptoken"))
    page = {"@odata.context": "users", "value": rows} | ({} if "$skiptoken" in seen.query else {"@odata.count": 5})
    link = f"http://{seen.head['host']}/v1.0/users?$top=2&$skiptoken={rows[-1]['id']}"
    return reply(page | ({"@odata.nextLink": link} if has_more else {}))


def shopify(seen):
    if seen.path == "/admin/oauth/access_token":
        if dict(parse_qsl(seen.body.decode())).get("client_secret") != "the-key":
            return reply({"error": "invalid_request"}, 400)
        return reply({"access_token": "issued", "scope": "read_orders", "expires_in": 86399})
    if seen.head["x-shopify-access-token"] != "issued":
        return reply({"errors": "Invalid API key or access token"}, 401)
    rows, has_more = after(json.loads(seen.body).get("variables", {}).get("after"))
    orders = {"nodes": rows, "pageInfo": {"hasNextPage": has_more, "endCursor": rows[-1]["id"]}}
    cost = {"requestedQueryCost": 4, "throttleStatus": {"maximumAvailable": 2000.0, "currentlyAvailable": 1996}}
    return reply({"data": {"orders": orders}, "extensions": {"cost": cost}})


def notion(seen):
    if (seen.method, seen.head["authorization"]) != ("POST", "Bearer the-key") or not seen.head["notion-version"]:
        return reply({"object": "error", "code": "unauthorized"}, 401)
    rows, has_more = after(json.loads(seen.body).get("start_cursor"))
    cursor = rows[-1]["id"] if has_more else None
    return reply({"object": "list", "results": rows, "next_cursor": cursor, "has_more": has_more, "type": "page"})


@pytest.mark.parametrize(
    ("name", "api"),
    [("GitHub", github), ("Stripe", stripe), ("Microsoft Graph", graph), ("Shopify", shopify), ("Notion", notion)],
)
def test_all_rows_are_loaded(project, serve, monkeypatch, name, api):
    config = re.search(rf"^# {name}\n(.*?)(?=^\n|^```)", DOCS, re.MULTILINE | re.DOTALL)[1]
    for variable in re.findall(r"secret\('(\w+)", config):
        monkeypatch.setenv(variable, "the-key")
    server = serve(api, api, reply(status=429, Retry_After=1), api)
    config = re.sub(r"(?<=url: )https://[^/]+", server.url, config)
    assert config.count("url: ") == config.count(server.url)
    project.result(config + "- write: o.csv")
    assert project.read("o.csv").split() == ["id", *(row["id"] for row in ROWS)]
