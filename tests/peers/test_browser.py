"""/docs in a real browser that can reach nothing but the server."""

import shutil

import pytest

pytestmark = pytest.mark.peers


def test_try_it_out_succeeds_on_every_operation(server):
    from playwright.sync_api import expect, sync_playwright

    chromium = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if not chromium:
        pytest.skip("no Chromium on PATH")
    outside = []

    def guard(route):
        if route.request.url.startswith(server.url):
            route.continue_()
        else:
            outside.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=chromium, args=[offline]).new_page()
        page.route("**/*", guard)
        page.goto(server.url + "/docs")
        operations = page.locator(".opblock")
        expect(operations).to_have_count(len(server.http.get("/openapi.json").json()["paths"]))
        for operation in operations.all():
            operation.locator(".opblock-summary-control").click()
            operation.get_by_role("button", name="Try it out").click()
            examples = operation.locator(".opblock-section-request-body .examples-select select")
            for index in range(examples.locator("option").count() or 1):
                if index:
                    examples.select_option(index=index)
                with page.expect_response(
                    lambda each: each.request.resource_type == "fetch"
                ) as reply:
                    operation.get_by_role("button", name="Execute").click()
                assert reply.value.status == 200, reply.value.text()
                expect(
                    operation.locator(".live-responses-table tbody .response-col_status")
                ).to_have_text("200")
            operation.locator(".opblock-summary-control").click()
    assert outside == []
