"""Each limit of a request, just within it and just past it. The app runs in this process."""

import gc
import gzip
import json
import sys
import weakref

import pytest

from service.api import Settings, app_for_engine, create_app
from service.core.engine import Engine
from service.web.body_reader import BodyReader
from tests import requests
from tests.regions import shared_file
from tests.requests import SCALARS, assert_problem, descriptor
from tests.samples import tensor
from tests.web.test_embedding import KEY, caller

X = tensor((1, 4, 16, 16))
BODY_BYTES = 100_000

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


@pytest.fixture(scope="module")
def call():
    settings = Settings(backend="numpy", max_body_bytes=BODY_BYTES, max_tensor_bytes=X.nbytes)
    return caller(create_app(settings))


def padded_json(length):
    """A valid request of this length. Spaces within the tensor do not count as other JSON."""
    body = requests.encode("flat", X)["content"]
    return body[:-2] + b" " * (length - len(body)) + body[-2:]


async def in_chunks(body):
    for start in range(0, len(body), 999):
        yield body[start : start + 999]


@pytest.mark.parametrize(
    "arguments",
    [
        lambda body: {"content": body},
        lambda body: {"content": in_chunks(body)},
        lambda body: {"content": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}},
    ],
    ids=["whole", "chunked", "compressed"],
)
def test_the_bodys_length(call, arguments):
    assert call("POST", "/lrn", **arguments(padded_json(BODY_BYTES))).status_code == 200
    refusal = call("POST", "/lrn", **arguments(padded_json(BODY_BYTES + 1)))
    assert_problem(refusal, 413, "LRN_MAX_BODY_BYTES")


def test_a_declared_length_is_refused_before_the_body_is_read(call):
    headers = {"Content-Length": str(BODY_BYTES + 1)}
    assert_problem(call("POST", "/lrn", headers=headers), 413, f"found {BODY_BYTES + 1}")


def test_compressed_bytes_count_though_they_expand_to_nothing(call):
    empty_member = gzip.compress(b"", mtime=0)
    body = in_chunks(empty_member * (BODY_BYTES // len(empty_member) + 1))
    refusal = call("POST", "/lrn", content=body, headers={"Content-Encoding": "gzip"})
    assert_problem(refusal, 413, "LRN_MAX_BODY_BYTES")


@pytest.mark.parametrize("form", ["binary", "npy", "base64", "flat"])
def test_the_tensors_size(call, form):
    assert call("POST", **requests.encode(form, X)).status_code == 200
    larger = tensor((1, 1, 1, X.size + 1))
    assert_problem(call("POST", **requests.encode(form, larger)), 413, "LRN_MAX_TENSOR_BYTES")


def test_one_servers_limit_does_not_reach_another_through_a_cache(call):
    request = requests.encode("binary", tensor((2, *X.shape[1:])))
    assert caller(create_app(Settings(backend="numpy")))("POST", **request).status_code == 200
    assert_problem(call("POST", **request), 413)


def test_the_json_beside_the_tensors(call):
    text = json.dumps(descriptor(X)).ljust(64 << 10)
    assert call("POST", "/lrn/validate", content=text).status_code == 200
    assert_problem(call("POST", "/lrn/validate", content=text + " "), 413, "65536")
    body = requests.encode("flat", X)["content"]
    assert call("POST", "/lrn", content=b" " * 65000 + body).status_code == 200
    assert_problem(call("POST", "/lrn", content=b" " * 65536 + body), 413, "65536")


def test_nesting(call):
    def nested(levels):
        wrapped = {"Desc": descriptor(X), "bindings": json.loads("[" * levels + "]" * levels)}
        return call("POST", "/lrn/validate", json=wrapped)

    assert nested(15).status_code == 200
    assert_problem(nested(16), 413, "16 levels")


def test_the_npy_header(call):
    def post(length):
        text = repr({"descr": "<f4", "fortran_order": False, "shape": X.shape}).ljust(length - 10)
        header = b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode()
        return call("POST", "/lrn", content=header + X.tobytes(), params=SCALARS)

    assert post(10_000).status_code == 200
    assert_problem(post(10_001), 413, "10000")


def test_the_protocols_reserved_parameters_and_other_query_names_are_ignored(call):
    names = ["sequence_id", "priority", "timeout", "headers", "triton_x", "content_type"]
    given = {"name": "input", "shape": X.shape, "datatype": "FP32", "data": X.tolist()}
    body = {"parameters": SCALARS | dict.fromkeys(names, 1), "inputs": [given]}
    assert call("POST", "/v2/models/lrn/infer?trace=1", json=body).status_code == 200


@pytest.mark.parametrize("cut", [None, -1])
@pytest.mark.parametrize("form", ["binary", "base64"])
def test_a_body_is_freed_without_the_garbage_collector(call, monkeypatch, form, cut):
    readers, start = [], BodyReader.__init__

    def noted(reader, transfer):
        readers.append(weakref.ref(reader))
        start(reader, transfer)

    monkeypatch.setattr(BodyReader, "__init__", noted)
    request = requests.encode(form, X)
    gc.disable()
    try:
        response = call("POST", **request | {"content": request["content"][:cut]})
        assert (response.is_success, [each() for each in readers]) == (cut is None, [None])
    finally:
        gc.enable()


def test_head_is_answered_as_get(call):
    assert call("HEAD", "/info").headers["Content-Length"] == str(len(call("GET", "/info").content))


@needs_linux
def test_a_regions_name():
    call = caller(create_app(Settings(backend="numpy", shared_memory=True, api_key="sesame")))
    with shared_file(8) as (path, _):
        for length, status in ((256, 200), (257, 400)):
            url = f"/v2/systemsharedmemory/region/{'x' * length}/register"
            response = call("POST", url, json={"key": path.name, "byte_size": 8}, headers=KEY)
            assert response.status_code == status


@needs_linux
def test_with_no_key_a_caller_whose_user_is_unknown_gets_no_shared_memory():
    call = caller(create_app(Settings(backend="numpy", shared_memory=True)))
    for kind in ("system", "cuda"):
        for path in ("", "/region/a"):
            assert call("GET", f"/v2/{kind}sharedmemory{path}/status").status_code == 403
            assert call("POST", f"/v2/{kind}sharedmemory{path}/unregister").status_code == 403
        assert call("POST", f"/v2/{kind}sharedmemory/region/a/register").status_code == 403
    for tensors in ({"input": {"region": "a"}}, {"input": X.tolist(), "output": {"region": "a"}}):
        body = {"descriptor": descriptor(X)} | tensors
        assert_problem(call("POST", "/lrn", json=body), 403, "LRN_API_KEY")
    shared = {"shared_memory_region": "a", "shared_memory_byte_size": X.nbytes}
    given = {"name": "input", "shape": X.shape, "datatype": "FP32", "parameters": shared}
    body = {"parameters": SCALARS, "inputs": [given]}
    assert call("POST", "/v2/models/lrn/infer", json=body).status_code == 403
    assert call("POST", **requests.encode("base64", X)).status_code == 200


@needs_linux
def test_a_cuda_region_that_comes_too_early_does_not_fail_the_server(monkeypatch):
    engine = Engine(Settings(backend="numpy", shared_memory=True, api_key="sesame"))
    monkeypatch.setattr(engine, "start", lambda: None)  # so it never gets warm
    call = caller(app_for_engine(engine))
    body = {"raw_handle": {"b64": "A" * 86 + "=="}, "device_id": 0, "byte_size": 8}
    refusal = call("POST", "/v2/cudasharedmemory/region/a/register", json=body, headers=KEY)
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
    assert call("GET", "/health/live").status_code == 200
