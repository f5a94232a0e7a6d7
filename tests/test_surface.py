"""What programs and stored files rely on. A release may add to these, and may not change them."""

import inspect
import subprocess
import sys

import service
from service import api, errors, kernels, presets
from service.spec.parameters import Options
from tests.servers import ROOT


def test_public_names():
    assert service.__all__ == [
        "AsyncClient",
        "Client",
        "LrnError",
        "__version__",
        "errors",
        "presets",
    ]
    assert kernels.__all__ == ["lrn", "lrn_grad"]
    assert api.__all__ == ["Settings", "create_app"]
    assert presets.__all__ == [
        "caffe",
        "cudnn",
        "onednn",
        "onnx",
        "openvino",
        "pytorch",
        "tensorflow",
    ]
    assert (
        " ".join(Options.__annotations__)
        == "alpha beta bias cross_channel even_window cross_channel_region layout"
    )


def test_both_clients_have_the_same_methods():
    def methods(client):
        members = inspect.getmembers(client, inspect.isfunction)
        return {
            name.replace("aclose", "close"): inspect.signature(each)
            for name, each in members
            if name[0] != "_"
        }

    assert methods(service.Client) == methods(service.AsyncClient)
    assert list(methods(service.Client)) == [
        "close",
        "info",
        "lrn",
        "lrn_grad",
        "shared_array",
        "validate",
    ]


def test_error_codes():
    assert {error.code: error.status for error in errors.SERVER_ERRORS} == {
        "malformed_request": 400,
        "unauthorized": 401,
        "forbidden": 403,
        "not_found": 404,
        "method_not_allowed": 405,
        "upload_timeout": 408,
        "conflict": 409,
        "limit_exceeded": 413,
        "unsupported_media": 415,
        "invalid_descriptor": 422,
        "invalid_tensor": 422,
        "internal_error": 500,
        "overloaded": 503,
        "gpu_out_of_memory": 503,
        "backend_unavailable": 503,
    }


def test_every_setting_and_error_code_is_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    names = [f"LRN_{name.upper()}" for name in api.Settings.model_fields]
    names += [error.code for error in errors.SERVER_ERRORS]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_a_saved_request_still_opens(server):
    body = (ROOT / "tests" / "data" / "request.json").read_bytes()
    assert server.http.post("/lrn", content=body).json()["output"] == [0.4, 0.2, 0.5]


def test_the_sdk_imports_no_server_and_no_compiler():
    script = "import sys, service; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "httpx" in loaded
    assert not {"fastapi", "starlette", "uvicorn", "pydantic", "cupy", "numba", "torch"} & set(
        loaded
    )
