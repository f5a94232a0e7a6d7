"""The app mounted in a host app, behind a prefix, and called from other origins."""

import asyncio
import gzip

import httpx
import pytest
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware
from pydantic import ValidationError

from service.api import Settings, create_app
from tests import oracle, requests
from tests.requests import assert_problem
from tests.samples import STRONG, tensor

KEY = {"Authorization": "Bearer sesame"}
ORIGIN = "https://app.example"


def caller(app, prefix=""):
    def call(method, url, **arguments):
        async def send():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                return await client.request(method, f"http://host{prefix}{url}", **arguments)

        return asyncio.run(send())

    return call


def app_with(**settings):
    return create_app(Settings(backend="numpy", api_key="sesame", **settings))


@pytest.fixture(scope="module")
def mounted():
    host = FastAPI()
    host.mount("/lrn", app_with())
    host.add_middleware(GZipMiddleware)

    @host.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["X-Host"] = "yes"
        return response

    return caller(host, "/lrn")


@pytest.mark.parametrize("form", ["binary", "npy", "base64", "flat"])
@pytest.mark.parametrize("side", [3, 100])
def test_mounted_it_computes_through_the_hosts_middleware(mounted, form, side):
    x = tensor((1, 16, side, side))
    request = requests.encode(form, x)
    request["headers"] |= KEY | {"Content-Encoding": "gzip"}
    response = mounted("POST", **request | {"content": gzip.compress(request["content"], 1)})
    assert response.headers["X-Host"] == "yes"
    oracle.check(requests.decode(form, response, x), x, 3, **STRONG)
    assert "lrn_budget_used_bytes 0.0" in mounted("GET", "/metrics", headers=KEY).text


def test_mounted_it_answers_as_at_the_root(mounted):
    for path in ("/health/live", "/v2/health/ready"):
        assert mounted("GET", path).status_code == 200
    assert_problem(mounted("GET", "/info"), 401)
    assert_problem(mounted("GET", "/nowhere", headers=KEY), 404)
    assert_problem(mounted("POST", "/lrn", headers=KEY, content=b"{"), 400)
    assert list(mounted("GET", "/v2/models/x", headers=KEY).json()) == ["error"]
    assert mounted("GET", "/openapi.json", headers=KEY).json()["servers"] == [{"url": "/lrn"}]
    metrics = mounted("GET", "/metrics", headers=KEY).text
    assert 'route="other",status="404"' in metrics
    assert 'route="/v2/models/{model}",status="404"' in metrics


def test_a_root_path_that_is_also_a_route():
    call = caller(app_with(root_path="/lrn/"))
    assert call("GET", "/openapi.json", headers=KEY).json()["servers"] == [{"url": "/lrn"}]
    request = requests.encode("base64", tensor((1, 3, 1, 1)))
    assert call("POST", **request | {"headers": KEY}).status_code == 200


@pytest.mark.parametrize(
    ("public", "open_paths"),
    [
        ("", []),
        ("metrics", ["/metrics"]),
        ("Docs, metrics", ["/docs", "/docs/swagger-ui.css", "/openapi.json", "/metrics"]),
    ],
)
def test_public_opens_only_what_it_names(monkeypatch, public, open_paths):
    monkeypatch.setenv("LRN_PUBLIC", public)
    call = caller(app_with())
    paths = ["/docs", "/docs/swagger-ui.css", "/openapi.json", "/metrics", "/info", "/v2", "/lrn"]
    assert [path for path in paths if call("GET", path).status_code != 401] == open_paths


def test_cors(monkeypatch):
    monkeypatch.setenv("LRN_CORS_ORIGINS", "http://localhost:5173, https://App.example:443/")
    call = caller(app_with())
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,lrn-descriptor",
    }
    preflight = call("OPTIONS", "/lrn", headers=asking | {"Origin": ORIGIN})
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Origin"]) == (
        200,
        ORIGIN,
    )
    other = call("OPTIONS", "/lrn", headers=asking | {"Origin": "https://other.example"})
    assert "Access-Control-Allow-Origin" not in other.headers
    assert_problem(other, 401)
    assert other.headers["X-Request-ID"]
    assert 'lrn_refusals_total{code="unauthorized"} 1' in call("GET", "/metrics", headers=KEY).text
    refusal = call("POST", "/lrn", headers={"Origin": ORIGIN})
    assert (refusal.status_code, refusal.headers["Access-Control-Allow-Origin"]) == (401, ORIGIN)
    assert "LRN-Backend, Server-Timing" in refusal.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize(
    "setting",
    [
        {"cors_origins": "app.example"},
        {"cors_origins": "https://app.example/page"},
        {"public": "info"},
        {"root_path": "lrn"},
        {"root_path": "/a b"},
        {"max_connections": 0},
    ],
    ids=str,
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValidationError, match=next(iter(setting))):
        Settings(**setting)
