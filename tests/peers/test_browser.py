"""/docs, and which pages may call, in a real browser that can reach nothing but loopback."""

import http.server
import json
import shutil
import sys
import threading
from contextlib import contextmanager

import pytest

from tests import requests
from tests.deploy.nginx import needs_nginx, running_nginx
from tests.samples import tensor
from tests.servers import ROOT, free_port, running_server, wait_until

pytestmark = pytest.mark.peers

NAME = "page.test"  # the browser is told that this name leads to 127.0.0.1
BODY = json.dumps(json.loads((ROOT / "tests/data/request.json").read_bytes()))


@pytest.fixture(scope="module")
def server():
    with running_server(backend="numpy", shared_memory=sys.platform == "linux") as running:
        yield running


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    names = ["chromium", "chromium-browser", "google-chrome"]
    if not (chromium := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("no Chromium on PATH")
    requested = []
    with sync_playwright() as playwright:
        offline = f"--host-resolver-rules=MAP {NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=chromium, args=[offline]).new_page()
        page.on("request", lambda request: requested.append(request.url))
        yield page
    local = ("http://127.0.0.1:", f"http://{NAME}:", "data:", "blob:")
    assert [url for url in requested if not url.startswith(local)] == []


@contextmanager
def website(server=None, prefix="/lrn"):
    """An empty page, and under `prefix` a proxy that strips it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, kind, body = 404 if self.path != "/" else 200, "text/html", b"<p>"
            if self.path.startswith(f"{prefix}/"):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                path, headers = self.path.removeprefix(prefix), dict(self.headers)
                reply = server.http.request(self.command, path, content=sent, headers=headers)
                status, kind, body = reply.status_code, reply.headers["Content-Type"], reply.content
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{site.server_port}"
        finally:
            site.shutdown()


def try_out(page, operation):
    """Execute each of the operation's examples, and return the statuses."""
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    examples, statuses = (
        operation.locator(".opblock-section-request-body .examples-select select"),
        set(),
    )
    for index in range(examples.locator("option").count() or 1):
        if index:
            examples.select_option(index=index)
        with page.expect_response(lambda each: each.request.resource_type == "fetch") as reply:
            operation.get_by_role("button", name="Execute").click()
        statuses.add(reply.value.status)
        operation.locator(".live-responses-table tbody .response-col_status").wait_for()
    operation.get_by_role("button", name="Cancel").click()
    operation.locator(".opblock-summary-control").click()
    return statuses


def test_try_it_out_succeeds_on_every_operation(server, page):
    from playwright.sync_api import expect

    page.goto(server.url + "/docs")
    operations = page.locator(".opblock")
    expect(operations).to_have_count(len(server.http.get("/openapi.json").json()["paths"]))
    # These need a caller's memory, or a file.
    skipped = page.locator('[data-path*="{name}"], [data-path$="/binary"], [data-path$="/npy"]')
    for operation in operations.filter(has_not=skipped).all():
        assert try_out(page, operation) == {200}


@pytest.mark.parametrize("form", ["binary", "npy"])
def test_try_it_out_with_a_file(server, page, form):
    page.goto(server.url + "/docs")
    operation = page.locator(f"#operations-Operator-lrn_{form}")
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    if form == "npy":
        operation.locator('[data-param-name="Preset"] select').select_option("pytorch")
        operation.locator('[data-param-name="arguments"] textarea').fill('{"size": 3}')
    content = requests.encode(form, tensor((1, 3, 1, 1)))["content"]
    file = {"name": "x", "mimeType": requests.BINARY, "buffer": content}
    operation.locator("input[type=file]").set_input_files(file)
    page.wait_for_timeout(500)  # the page takes typed text after a pause
    with page.expect_response(lambda each: each.request.resource_type == "fetch") as reply:
        operation.get_by_role("button", name="Execute").click()
    assert reply.value.status == 200, reply.value.text()


def test_the_docs_work_with_a_key_behind_a_prefix(page):
    with (
        running_server(
            backend="numpy", api_key="secret", public="docs", root_path="/lrn"
        ) as server,
        website(server) as url,
    ):
        page.goto(f"{url}/lrn/docs")
        operation = page.locator(".opblock").first
        assert try_out(page, operation) == {401}
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill("secret")
        page.locator(".modal-ux button.authorize").click()
        page.get_by_role("button", name="Close").click()
        assert try_out(page, operation) == {200}


_FETCH = """async ([url, body, key]) => {
    try {
        const sent = {method: "POST", body, headers: {Authorization: `Bearer ${key}`}};
        const reply = await fetch(url, sent);
        const headers = ["LRN-Backend", "Server-Timing"].map(name => reply.headers.get(name));
        return [reply.status, await reply.json(), ...headers];
    } catch (error) {
        return error.name;
    }
}"""


def test_only_a_named_origin_may_call(page):
    with (
        website() as named,
        website() as other,
        running_server(backend="numpy", api_key="secret", cors_origins=named) as server,
    ):
        page.goto(named)
        status, reply, backend, timing = page.evaluate(
            _FETCH, [f"{server.url}/lrn", BODY, "secret"]
        )
        assert (status, reply["output"], backend) == (200, [0.4, 0.2, 0.5], "numpy")
        assert "compute;dur=" in timing
        status, reply, *_ = page.evaluate(_FETCH, [f"{server.url}/lrn", BODY, "wrong"])
        assert (status, reply["code"]) == (401, "unauthorized")
        page.goto(other)
        assert page.evaluate(_FETCH, [f"{server.url}/lrn", BODY, "secret"]) == "TypeError"


# The browser sends this POST from any page, and needs permission only to show the reply.
_PLAIN_POST = """([url, body]) => fetch(url, {method: "POST", body}).then(
    reply => reply.json().then(document => [reply.status, document.output ?? document.code]),
    error => error.name,
)"""


def test_with_no_key_another_sites_page_gets_nothing_computed(page):
    with (
        website() as named,
        website() as other,
        running_server(backend="numpy", cors_origins=named) as server,
    ):
        refusals = 'lrn_refusals_total{code="forbidden"}'
        request = [f"{server.url}/lrn", BODY]
        # The first differs from the server only in its port.
        for count, site in enumerate([other, other.replace("127.0.0.1", NAME)], 1):
            page.goto(site)
            assert page.evaluate(_PLAIN_POST, request) == "TypeError"
            wait_until(lambda count=count: server.metric(refusals) == count)
        assert server.metric('lrn_stage_seconds_count{stage="compute"}') == 0
        page.goto(named)
        assert page.evaluate(_PLAIN_POST, request) == [200, [0.4, 0.2, 0.5]]


def test_a_page_whose_name_now_leads_to_the_server_is_refused(server, page):
    """After DNS rebinding, the browser takes the page and the server for one origin."""
    page.goto(f"http://{NAME}:{server.port}/health/live")
    assert page.evaluate(_PLAIN_POST, ["/lrn", BODY]) == [403, "forbidden"]
    assert page.evaluate("fetch('/v2/systemsharedmemory/status').then(it => it.status)") == 403


@needs_nginx
@pytest.mark.parametrize(
    ("host", "is_named", "status"),
    [("127.0.0.1", False, 200), (NAME, False, 403), (NAME, True, 200)],
)
def test_the_docs_behind_nginx(page, tmp_path, host, is_named, status):
    port = free_port()
    origin = f"http://{host}:{port}"
    with (
        running_server(backend="numpy", cors_origins=origin if is_named else "") as server,
        running_nginx(tmp_path, server, server, port),
    ):
        page.goto(origin)
        assert try_out(page, page.locator("#operations-Operator-lrn")) == {status}
