import sys

import pytest

from pipecfg import StepError
from pipecfg.databases.database import check_url
from pipecfg.errors import UsageError


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("shop.db", "must be a URL"),
        ("postgresql://ann:sesame@host:port/shop", "must be a URL"),
        ("postgresql://ann:open@sesame@host/shop", "%40"),
        ("sqlite://shop.db", "three slashes"),
        ("nosuch://ann:sesame@host/shop", "unknown kind of database 'nosuch'"),
        ("postgres://ann:sesame@host/shop", r"pip install 'path/to/pipecfg\[postgres\]'"),
        ("mysql://ann:sesame@host/shop", r"pip install 'path/to/pipecfg\[mysql\]'"),
        ("duckdb://shop.duckdb", "three slashes"),
    ],
)
def test_bad_urls(url, message, monkeypatch):
    for driver in ("psycopg", "pymysql"):
        monkeypatch.setitem(sys.modules, driver, None)
    with pytest.raises(UsageError, match=message) as caught:
        check_url(url)
    assert "sesame" not in str(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize("form", ["postgres://pipecfg:sesame@{}", "postgresql://pipecfg@{}?password=sesame"])
def test_a_wrong_password_is_not_shown(postgres, form):
    postgres.url = form.format(postgres.url.rpartition("@")[2])
    with pytest.raises(StepError, match="authentication failed") as caught:
        postgres.read()
    error = caught.value
    while error:
        assert "sesame" not in f"{error} {error!r}"
        error = error.__cause__ or error.__context__
