"""The alert rules, and the metrics that they read."""

import re
import shutil
import subprocess

import pytest

from service import errors
from tests import requests
from tests.samples import tensor
from tests.servers import ROOT

RULES = (ROOT / "deploy/alerts.yaml").read_text()

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


def promtool(*arguments, given=None):
    run = subprocess.run(["promtool", *arguments], input=given, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.fixture(scope="module")
def page(small_server):
    small_server.http.post(**requests.encode("binary", tensor((1, 4, 3, 3))))
    small_server.http.post("/v2/models/lrn/infer", content=b"{")
    return small_server.http.get("/metrics").text


@needs_promtool
def test_each_alert_fires_when_it_should_and_not_otherwise():
    promtool("test", "rules", ROOT / "tests/deploy/alerts_test.yaml")


@needs_promtool
def test_prometheus_accepts_the_page_of_metrics(page):
    promtool("check", "metrics", given=page)


def test_the_rules_read_only_what_a_server_reports(page):
    for name in set(re.findall(r"(?<!:)\blrn_\w+", RULES)):
        assert re.search(rf"^{name}[{{ ]", page, re.MULTILINE), name
    codes = "|".join(re.findall(r'code=~?"(.*?)"', RULES)).split("|")
    known = {errors.LrnError, errors.OverloadedError, errors.GpuOutOfMemoryError}
    assert set(codes) == {each.code for each in known}


def test_the_alert_on_slow_calls_selects_every_route_that_computes(small_server, page):
    paths = small_server.http.get("/openapi.json").json()["paths"]
    computing = {
        path
        for path, operations in paths.items()
        if "LRN-Backend" in str(operations.get("post", {}).get("responses", {}).get("200"))
    }
    (timed,) = re.findall(r'route=~"(.*?)"', RULES)
    assert {path for path in paths if re.fullmatch(timed, path)} == computing
    labels = re.findall(r'lrn_request_seconds_count{route="(.*?)"', page)
    assert {"/lrn", "/v2/models/{model}/infer"} <= computing & set(labels)


@needs_promtool
def test_prometheus_accepts_the_manuals_configuration(tmp_path):
    manual = (ROOT / "docs/operations.md").read_text(encoding="utf-8")
    (configuration,) = re.findall(r"```yaml\n([^`]*)```", manual)
    files = {"prometheus.yml": configuration, "alerts.yaml": RULES, "key.txt": "sesame"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    promtool("check", "config", tmp_path / "prometheus.yml")
