"""What the manual shows, and so what programs rely on. A release may only add to it."""

import inspect
import json
import re
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

import service
from service import api, errors
from tests.servers import ROOT

MANUAL = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))

EXPORTS = {
    "service": "AsyncClient Client LrnError __version__ errors presets",
    "service.api": "Settings create_app",
    "service.kernels": "lrn lrn_grad",
    "service.presets": "caffe cudnn onednn onnx openvino pytorch tensorflow",
    "service.torch": "LocalResponseNorm local_response_norm lrn replace restore",
}
ERRORS = {
    "MalformedRequestError": (400, "malformed_request"),
    "UnauthorizedError": (401, "unauthorized"),
    "ForbiddenError": (403, "forbidden"),
    "NotFoundError": (404, "not_found"),
    "MethodNotAllowedError": (405, "method_not_allowed"),
    "UploadTimeoutError": (408, "upload_timeout"),
    "ConflictError": (409, "conflict"),
    "LimitExceededError": (413, "limit_exceeded"),
    "UnsupportedMediaError": (415, "unsupported_media"),
    "InvalidDescriptorError": (422, "invalid_descriptor"),
    "InvalidTensorError": (422, "invalid_tensor"),
    "LrnError": (500, "internal_error"),
    "OverloadedError": (503, "overloaded"),
    "GpuOutOfMemoryError": (503, "gpu_out_of_memory"),
    "BackendUnavailableError": (503, "backend_unavailable"),
}
SDK_ERRORS = ["ConnectionFailedError", "InvalidSettingError"]
SETTINGS = """
    access_log api_key backend cors_origins download_timeout_seconds drain_seconds gpu_memory_bytes
    header_timeout_seconds host log_format log_level max_body_bytes max_connections max_tensor_bytes
    memory_budget_bytes min_bytes_per_second port public queue_size queue_timeout_seconds root_path
    shared_memory shared_memory_bytes shutdown_timeout_seconds spool_bytes ssl_ca_certs ssl_certfile
    ssl_keyfile ssl_keyfile_password threads uds upload_timeout_seconds workers
"""
PARAMETERS = "local-size alpha beta bias no-cross-channel preset descriptor layer gradient layout"
FLAGS = {
    "serve": " ".join(set(SETTINGS.split()) - {"api_key", "ssl_keyfile_password"}),
    "run": f"output url backend threads {PARAMETERS}",
    "check": "layer directml",
    "rewrite": "output to layer json",
    "compare": f"rtol atol output-layout plot json only {PARAMETERS}",
    "identify": "size alpha beta bias layout output-layout descriptor rtol atol",
    "vectors": "only",
}
ROUTES = [
    *(f"POST /lrn{rest}" for rest in ("", "/grad", "/validate")),
    *(f"POST /lrn{grad}/{form}" for grad in ("", "/grad") for form in ("binary", "npy")),
    *(f"GET {path}" for path in ("/info", "/health/live", "/health/ready", "/metrics", "/v2")),
    *(
        f"{method} /v2/{kind}sharedmemory/{rest}"
        for kind in ("system", "cuda")
        for method, rest in [
            ("POST", "region/{name}/register"),
            ("POST", "region/{name}/unregister"),
            ("POST", "unregister"),
            ("GET", "region/{name}/status"),
            ("GET", "status"),
        ]
    ),
]
METRICS = """
    budget_bytes budget_used_bytes build_info idle_buffer_bytes queue_length ready
    received_bytes_total refusals_total request_seconds requests_total sent_bytes_total
    stage_seconds
"""


def assert_in_the_manual(names):
    assert [name for name in names if not re.search(rf"{name}\b", MANUAL)] == []


@pytest.mark.parametrize("module", EXPORTS)
def test_exports(module):
    if module == "service.torch":
        pytest.importorskip("torch")
    assert sorted(import_module(module).__all__) == EXPORTS[module].split()
    assert_in_the_manual(EXPORTS[module].split())


def test_both_clients_have_the_same_methods():
    def methods(client):
        members = inspect.getmembers(client, inspect.isfunction)
        public = {name.replace("aclose", "close"): it for name, it in members if name[0] != "_"}
        return {name: inspect.signature(each) for name, each in public.items()}

    assert methods(service.Client) == methods(service.AsyncClient)
    assert " ".join(methods(service.Client)) == "close info lrn lrn_grad shared_array validate"


def test_errors():
    assert sorted(errors.__all__) == sorted([*ERRORS, *SDK_ERRORS])
    classes = {name: getattr(errors, name) for name in ERRORS}
    assert {name: (each.status, each.code) for name, each in classes.items()} == ERRORS
    assert_in_the_manual([*errors.__all__, *(code for _, code in ERRORS.values())])


def test_settings():
    assert sorted(api.Settings.model_fields) == SETTINGS.split()
    assert_in_the_manual(f"LRN_{name.upper()}" for name in SETTINGS.split())


@pytest.mark.parametrize("command", FLAGS)
def test_flags(cli, command):
    offered = set(re.findall(r"--([a-z-]+)", cli(f"{command} --help")[1]))
    assert set(FLAGS[command].replace("_", "-").split()) - offered == set()


def test_exit_codes(cli):
    np.save("x.npy", np.full((1, 2, 1, 1), 0.1, "f4"))
    lines = {
        0: "run x.npy -o y.npy --local-size 3",
        1: "run missing.npy -o y.npy --local-size 3",
        2: "run x.npy",
        3: "compare x.npy y.npy --local-size 3 --alpha 100",
        4: "compare x.npy y.npy --local-size 3",
    }
    assert [cli(line)[0] for line in lines.values()] == list(lines)


def test_routes():
    paths = json.loads((ROOT / "openapi" / "openapi.json").read_bytes())["paths"]
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert set(ROUTES) - routes == set()


def test_metrics(small_server):
    found = re.findall(r"# TYPE lrn_(\w+)", small_server.http.get("/metrics").text)
    assert sorted(name for name in found if not name.endswith("_created")) == METRICS.split()
    assert_in_the_manual(f"lrn_{name}" for name in METRICS.split())


def test_a_saved_request_still_opens(small_server):
    body = (ROOT / "tests" / "data" / "request.json").read_bytes()
    assert small_server.http.post("/lrn", content=body).json()["output"] == [0.4, 0.2, 0.5]


def test_the_sdk_imports_no_server_and_no_compiler():
    script = "import sys, service; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    heavy = {"fastapi", "starlette", "uvicorn", "pydantic", "cupy", "numba", "torch", "ml_dtypes"}
    assert ("httpx" in loaded, heavy & loaded) == (True, set())
