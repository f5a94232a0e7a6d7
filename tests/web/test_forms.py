"""POST /lrn and /lrn/grad in every form, against a real server."""

import base64
import gzip
import io
import json
import pickle
import zlib

import numpy as np
import pytest

from tests import oracle, requests
from tests.requests import assert_problem, binary_headers, descriptor
from tests.samples import STRONG, tensor

FORMS = ["base64", "flat", "nested", "binary", "npy"]
X = tensor((2, 5, 3, 3))
NPY = {"headers": {"Content-Type": "application/x-npy"}, "params": requests.SCALARS}


@pytest.fixture
def server(numpy_server):
    return numpy_server


def check(server, form, x=X, **changes):
    response = server.http.post(**requests.encode(form, x) | changes)
    oracle.check(requests.decode(form, response, x), x, 3, **STRONG)
    return response


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 31, 55, 55)])
def test_every_form(server, form, dtype, shape):
    x, g = tensor(shape, dtype), tensor(shape, dtype, seed=1)
    assert check(server, form, x).headers["LRN-Backend"] == "numpy"
    response = server.http.post(**requests.encode(form, x, g))
    oracle.check(requests.decode(form, response, x), x, 3, g, **STRONG)


@pytest.mark.parametrize("form", FORMS)
def test_chunked_compressed_and_undeclared_bodies(server, form):
    x = tensor((1, 20, 50, 50))
    request = requests.encode(form, x)
    body, headers = request["content"], request["headers"]
    check(server, form, x, content=iter([body[:1], body[1:7], body[7:99], body[99:]]))
    for name, compress in (("gzip", gzip.compress), ("deflate", zlib.compress)):
        check(server, form, x, content=compress(body), headers=headers | {"Content-Encoding": name})
    del headers["Content-Type"]
    check(server, form, x, headers=headers)
    check(server, form, x, headers=headers | {"Content-Type": "application/x-www-form-urlencoded"})
    if form != "binary":
        check(server, form, x, headers=headers | {"Content-Type": "text/plain;charset=UTF-8"})
    members = b"".join(map(gzip.compress, (body[:99], b"", body[99:])))
    check(server, form, x, content=members, headers=headers | {"Content-Encoding": "gzip"})


@pytest.mark.parametrize("form", ["base64", "nested"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_requests_saved_on_windows(server, form, encoding):
    body = json.loads(requests.encode(form, X)["content"])
    text = json.dumps({"Input": body["input"], "DESCRIPTOR": body["descriptor"]}, indent=4)
    check(server, form, content=text.replace("\n", "\r\n").encode(encoding), headers={})


def test_non_finite_numbers_and_filled_defaults(server):
    body = {
        "descriptor": {"InputTensor": {"Sizes": [1, 5, 1, 1]}, "LocalSize": 1, "Beta": 0},
        "input": ["NaN", "Infinity", "-Infinity", float("nan"), 2],
    }
    reply = server.http.post("/lrn", content=json.dumps(body)).json()
    assert reply["output"] == ["NaN", "Infinity", "-Infinity", "NaN", 2]
    assert reply["descriptor"]["Alpha"] == 0.0001


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f4")], ids=["C", "F", "big"])
def test_every_kind_of_npy(server, version, array):
    check(server, "npy", content=requests.npy(array, version))
    response = server.http.post(
        "/lrn/grad", content=requests.npy(X) + requests.npy(array, version), **NPY
    )
    oracle.check(requests.decode("npy", response, X), X, 3, X, **STRONG)


def test_query_values_as_people_type_them(server):
    url = "/lrn?local_size=3.0&ALPHA=0.25e+1&Beta=.75&Bias=1.5&CrossChannel=True&EvenWindow=ahead"
    check(server, "npy", url=url, params=None)


@pytest.mark.parametrize("form", ["binary", "base64"])
def test_strides_broadcast_and_padding(server, form):
    image = tensor((1, 70, 30, 30))
    x = np.broadcast_to(image, (2, 70, 30, 30))
    sizes, payload = x.shape, image.transpose(0, 2, 3, 1).tobytes()
    description = descriptor(
        x,
        InputTensor={"Sizes": sizes, "Strides": [0, 1, 2100, 70]},
        OutputTensor={"Strides": [70000, 1000, 32, 1], "TotalTensorSizeInBytes": 560000},
    )
    check(server, "binary", tensor((1, 1, 350, 400)))  # leaves a used buffer of the same size
    if form == "binary":
        data = server.http.post(
            "/lrn", content=payload, headers=binary_headers(description)
        ).content
    else:
        body = {"descriptor": description, "input": base64.b64encode(payload).decode()}
        data = base64.b64decode(server.http.post("/lrn", json=body).json()["output"])
    memory = np.frombuffer(data, np.float32).copy()
    result = np.ndarray(sizes, np.float32, memory, strides=(280000, 4000, 128, 4))
    oracle.check(result, x, 3, **STRONG)
    result[...] = 0
    assert memory.nbytes == 560000
    assert not memory.any()


def test_numbers_are_in_nchw_order_whatever_the_strides(server):
    strided = {"Sizes": X.shape, "Strides": [45, 1, 15, 5]}
    body = {
        "descriptor": descriptor(X, InputTensor=strided, OutputTensor=strided),
        "input": X.ravel().tolist(),
    }
    check(server, "flat", content=json.dumps(body))


@pytest.mark.parametrize("chunked", [False, True])
def test_only_three_payload_lengths_fit(server, chunked):
    x = tensor((1, 3, 1, 1), np.float16)
    total = {"DataType": 2, "Sizes": x.shape, "TotalTensorSizeInBytes": 12}
    for length in range(15):
        body = x.tobytes().ljust(length, b"\xff")[:length]
        response = server.http.post(
            "/lrn",
            content=iter([body]) if chunked else body,
            headers=binary_headers(descriptor(x, InputTensor=total)),
        )
        if length in (6, 8, 12):
            oracle.check(requests.decode("binary", response, x), x, 3, **STRONG)
        else:
            assert_problem(response, 422, "6 or 8 or 12 bytes")


def test_two_tensors_that_could_be_split_two_ways(server):
    x = tensor((1, 3, 1, 1), np.float16)
    request = requests.encode("binary", x, x)
    assert_problem(server.http.post(**request | {"content": bytes(14)}), 422, "6 + 8 or 8 + 6")
    padded = server.http.post(**request | {"content": (x.tobytes() + b"\xff\xff") * 2})
    oracle.check(requests.decode("binary", padded, x), x, 3, x, **STRONG)


def npz():
    file = io.BytesIO()
    np.savez(file, X)
    return file.getvalue()


def json_body(tensor_text, **fields):
    text = json.dumps({"descriptor": descriptor(X, **fields)})[:-1] + f', "input": {tensor_text}}}'
    return {"content": text, "headers": {"Content-Type": "application/json"}}


HUGE = {"Sizes": [60000, 60000, 1, 1], "Strides": [0, 0, 0, 0]}
THREE = {"LRN-Descriptor": json.dumps(descriptor(tensor((1, 3, 1, 1))))}
CURL = {"Content-Type": "application/x-www-form-urlencoded"}
GZIPPED = {"headers": requests.encode("binary", X)["headers"] | {"Content-Encoding": "gzip"}}
REFUSALS = [
    ({"content": b""}, 400, "not valid JSON: it is empty"),
    ({"content": b'// mine\n{"input": [1]}'}, 400, "a comment in line 1"),
    ({"content": b'```json\n{"input": [1]}\n```'}, 400, "a Markdown fence in line 1"),
    ({"content": b'{"input": [1],\n "descriptor": {"Beta": 1, }}'}, 400, "comma near line 2"),
    ({"content": b"{'input': [1]}"}, 400, "single or curly quote"),
    ({"content": b"'{descriptor:{LocalSize:5},input:[1]}'", "headers": CURL}, 400, "cmd.exe"),
    ({"content": b"""'{"input": [1]}'""", "headers": CURL}, 400, "cmd.exe"),
    ({"content": b"{descriptor: {LocalSize: 5}}"}, 400, "cmd.exe"),
    (json_body('"data:application/octet-stream;base64,AAAA"'), 400, "a data: URL"),
    (json_body(json.dumps(dict.fromkeys(range(2), 1))), 400, "input: found an object"),
    (json_body(json.dumps(dict.fromkeys(range(20000), 1))), 400, "Array.from"),
    (json_body('{"type": "Buffer", "data": [0, 0]}'), 400, "Array.from"),
    (json_body("{}"), 400, "Array.from"),
    ({"content": bytes(12), "headers": THREE | {"Content-Type": "text/plain"}}, 415, "text/plain"),
    ({"content": b"1.0,2.0,4.0\n", "headers": THREE | CURL}, 415, "numbers as text"),
    ({"content": b"[1, -2, 4e3]", "headers": THREE}, 415, "numbers as text"),
    (json_body("[1]", Layout="NHWC"), 422, "[H*W*C, 1, W*C, C]"),
    (json_body("[1]", preset="onnx"), 422, "?Preset="),
    (json_body('[1], "layout": "NHWC"'), 422, "every tensor Strides"),
    (json_body("[1]") | {"params": {"Preset": "onnx"}}, 422, "DirectML's own fields"),
    (requests.encode("binary", X) | {"params": {"Layout": "NHWC"}}, 422, "every tensor Strides"),
    ({"content": b"1234", "headers": binary_headers(descriptor(X, Layout="NHWC"))}, 422, "Strides"),
    ({"content": b'{"input": "AAAA'}, 400, "cut short"),
    (json_body('"AA*A"'), 400, "'*'"),
    (json_body("5"), 400, "base64 string or an array"),
    (json_body('[{"a": 1}]'), 400, "more than numbers"),
    (json_body('"AAAA"'), 422, "expected 360 bytes for FLOAT32 [2, 5, 3, 3], found 3"),
    (json_body("[1, 2]"), 422, "expected 90 numbers"),
    (json_body('[1], "input": [1]'), 422, "twice"),
    (json_body('[1], "inptu": [1]'), 422, "nearest known one is input"),
    (json_body("[1]", Alpha=float("nan")), 422, "Alpha"),
    (json_body('"AAAAAA=="', InputTensor=HUGE), 413, "LRN_MAX_TENSOR_BYTES"),
    (json_body("[1]", Alpha="x" * 70000), 413, "65536"),
    (json_body("[1]") | {"params": {"Beta": 1}}, 422, "query"),
    ({"json": {"descriptor": descriptor(X)}}, 422, "input: required"),
    ({"content": b"a,b", "headers": {"Content-Type": "text/csv"}}, 415, "text/csv"),
    ({"content": X.tobytes()}, 415, "LRN-Descriptor"),
    ({"content": b"{}", "headers": {"Content-Encoding": "br"}}, 415, "'br'"),
    ({"content": b"{}", "headers": [("Content-Encoding", "gzip")] * 2}, 415, "'gzip, gzip'"),
    ({"content": b"1234", "headers": {"Content-Type": requests.BINARY}}, 422, "LRN-Descriptor"),
    (
        {"content": b"1234", "headers": binary_headers(descriptor(X, InputTensor=HUGE))},
        413,
        "InputTensor",
    ),
    ({"content": b"1234", "headers": {"LRN-Descriptor": "{"}}, 400, "LRN-Descriptor"),
    (GZIPPED | {"content": X.tobytes()}, 400, "decompressed"),
    (GZIPPED | {"content": gzip.compress(X.tobytes())[:-3]}, 400, "cut short"),
    (GZIPPED | {"content": gzip.compress(X.tobytes()) + b"!"}, 400, "more bytes"),
    (NPY | {"content": requests.npy(X.astype(float))}, 422, "astype"),
    (NPY | {"content": requests.npy(X[0])}, 422, "4 dimensions"),
    (NPY | {"content": requests.npy(X.astype(object))}, 422, "pickle"),
    (NPY | {"content": pickle.dumps(X, 4)}, 400, "pickle"),
    (NPY | {"content": npz()}, 400, ".npz"),
    (NPY | {"content": requests.npy(X)[:40]}, 400, "header"),
    (NPY | {"content": requests.npy(X)[:-1]}, 422, "found 359"),
    (NPY | {"content": requests.npy(X) * 2}, 422, "found more"),
    (NPY | {"content": requests.npy(X), "params": {}}, 422, "LocalSize: required"),
    (NPY | {"content": requests.npy(X), "params": "LocalSize=3&Beta=0,75"}, 422, "Beta"),
    (NPY | {"content": requests.npy(X), "params": "LocalSize=3&LocalSize=5"}, 422, "twice"),
]


@pytest.mark.parametrize(
    ("arguments", "status", "words"), REFUSALS, ids=[each[2] for each in REFUSALS]
)
def test_refusals_name_the_cause(server, arguments, status, words):
    response = server.http.post(**{"url": "/lrn"} | arguments)
    assert_problem(response, status, words)
    assert len(response.content) < 500


def test_declared_bytes_may_look_like_text(server):
    x = np.frombuffer(b"1.0,2.0,4.0 ", np.float32).reshape(1, 3, 1, 1)
    check(server, "binary", x)


def test_validate(server):
    reply = server.http.post("/lrn/validate", json=descriptor(X)).json()
    assert (reply["input_bytes"], reply["output_bytes"]) == (360, 360)
    assert reply["descriptor"]["OutputTensor"] == {"DataType": "FLOAT32", "Sizes": [2, 5, 3, 3]}
    assert_problem(
        server.http.post("/lrn/validate", json=descriptor(X, LocalSize=0)), 422, "LocalSize"
    )
    assert_problem(server.http.post("/lrn/validate", content=iter([b" " * 70000])), 413)


def test_unknown_routes_and_methods(server):
    assert_problem(server.http.get("/nowhere"), 404)
    assert_problem(response := server.http.get("/lrn"), 405)
    assert response.headers["Allow"] == "POST"


@pytest.mark.slow
def test_a_308_megabyte_batch_passes_by_default(server):
    image = tensor((1, 192, 56, 56))
    x = np.broadcast_to(image, (128, 192, 56, 56))
    response = server.http.post(
        "/lrn", content=iter([image.tobytes()] * 128), headers=binary_headers(descriptor(x))
    )
    oracle.check(requests.decode("binary", response, x)[::127], x[:2], 3, **STRONG)
