import hmac

import httpx
import pytest

from pipecfg.server.triggers.webhooks import MAX_BODY

SECRET = "the-secret-of-the-shop-0123"
ECHO = "triggers: [{webhook: %s}]\npipeline: [use: {value: '${previous}'}]\n"


def call(api, path, secret=None, body=b"", **headers):
    headers |= {"Authorization": f"Bearer {secret}"} if secret else {}
    return httpx.post(api.url + path, content=body, headers=headers, trust_env=False)


def listed(api, pipeline):
    return next(each for each in api.get("webhooks").json() if each["pipeline"] == pipeline)


@pytest.fixture
def secret(api):
    (api.folder / "echo.yaml").write_text(ECHO % "echo")
    return listed(api, "echo")["secret"]


@pytest.mark.parametrize(
    ("path", "body", "input"),
    [("/hooks/echo", b'{"n": 1}', {"n": 1}), ("/hooks/echo", b"${1 + 1}", "${1 + 1}")],
)
def test_the_body_is_the_input(api, secret, path, body, input):
    answer = call(api, path, secret, body)
    assert answer.status_code == 202
    run = api.ended(answer.json()["id"])
    assert (run["status"], run["trigger"]) == ("succeeded", "webhook echo")
    assert api.get(f"runs/{run['id']}/result").json()["result"] == input


def test_a_signature_holds_for_its_body_only(api, secret):
    signed = {"X-Hub-Signature-256": "sha256=" + hmac.new(secret.encode(), b"[1]", "sha256").hexdigest()}
    assert [call(api, "/hooks/echo", body=body, **signed).status_code for body in (b"[1]", b"[2]")] == [202, 401]


def test_unknown_names_and_wrong_secrets_look_alike(api, secret):
    tries = [("echo", None), ("echo", "wrong"), ("echo", api.token), ("other", secret)]
    answers = [call(api, f"/hooks/{name}", offered) for name, offered in tries]
    assert len({each.text for each in answers}) == 1 and {each.status_code for each in answers} == {401}


def test_the_secret_is_private_and_opens_nothing_else(api, secret):
    for path in ("webhooks", "runs"):
        assert api.get(path, headers={"Authorization": f"Bearer {secret}"}).status_code == 401
    [file] = api.folder.glob(".pipecfg/*/webhooks/echo-*")
    assert file.stat().st_mode & 0o077 == 0 and listed(api, "echo")["secret"] == secret


def test_bad_bodies(api, secret):
    assert call(api, "/hooks/echo", secret, b"x" * (MAX_BODY + 1)).status_code == 413
    assert call(api, "/hooks/echo", secret, b"\xff").status_code == 422
    assert call(api, "/hooks/echo", secret, b"{", **{"Content-Type": "application/json"}).status_code == 422


@pytest.mark.parametrize("value", [SECRET, "", "short", "the token"])
def test_a_variable_holds_the_secret(api, monkeypatch, value):
    monkeypatch.setenv("SHOP", value := api.token if value == "the token" else value)
    (api.folder / "shop.yaml").write_text(ECHO % "shop, secret_variable: SHOP")
    assert call(api, "/hooks/shop", value).status_code == (202 if value == SECRET else 401)
    assert listed(api, "shop")["secret"] is None


@pytest.mark.parametrize(("allowed", "status"), [((), 401), (("SHOP",), 202)])
def test_a_saved_config_names_only_allowed_variables(serve, monkeypatch, allowed, status):
    monkeypatch.setenv("SHOP", SECRET)
    api = serve(variables=frozenset(allowed))
    assert api.put("pipelines/saved", content=ECHO % "shop, secret_variable: SHOP").is_success
    assert call(api, "/hooks/shop", SECRET).status_code == status


def test_a_request_that_finds_faults_is_a_failed_run(api):
    (api.folder / "faulty.yaml").write_text(ECHO % "faulty" + "oops: 1")
    hook = listed(api, "faulty")
    assert [call(api, "/hooks/faulty", secret).status_code for secret in ("wrong", hook["secret"])] == [401, 422]
    [run] = api.get("runs?pipeline=faulty").json()
    assert (run["status"], run["trigger"], hook["error"]) == ("failed", "webhook faulty", "its pipeline has faults")
