"""`Layout` and `Preset` in the .npy form's query and in /v2's parameters."""

import io
import json

import numpy as np
import pytest
import tritonclient.http as triton

from tests import oracle, requests
from tests.requests import SCALARS, assert_problem
from tests.samples import STRONG, tensor
from tests.spec.test_layouts import LAYOUTS, arranged, nchw_tensor
from tests.web.test_inference_protocol import INFER, given

X = tensor((2, 7, 4, 5))


@pytest.fixture
def server(numpy_server):
    return numpy_server


def post_npy(server, params, *arrays):
    path = "/lrn/grad" if len(arrays) == 2 else "/lrn"
    return server.http.post(path, params=params, content=b"".join(map(requests.npy, arrays)))


def test_a_preset_that_depends_on_the_layout(server):
    query = "Preset=onednn&local_size=3&alpha=1&beta=1&k=1&algorithm=lrn_within_channel&Layout=NCW"
    response = post_npy(server, query, np.full((1, 1, 1), 3, np.float32))
    assert np.load(io.BytesIO(response.content)).item() == pytest.approx(0.75)


def as_nchw(array, layout, like):
    present = "".join(axis for axis in "NCHW" if axis in layout)
    return np.einsum(f"{layout}->{present}", array).reshape(like.shape)


@pytest.mark.parametrize("across", [True, False])
@pytest.mark.parametrize("order", [np.ascontiguousarray, np.asfortranarray])
def test_npy_files_in_every_layout(small_server, order, across):
    for layout in LAYOUTS:
        x, params = nchw_tensor(layout), SCALARS | {"Layout": layout, "CrossChannel": across}
        sent = order(arranged(x, layout))
        for inputs, g in (([sent], None), ([arranged(x, layout), sent], x)):
            result = requests.decode("npy", post_npy(small_server, params, *inputs), x)
            assert (result.shape, result.flags.c_contiguous) == (sent.shape, True)
            oracle.check(as_nchw(result, layout, x), x, 3, g, **STRONG, cross_channel=across)


@pytest.mark.parametrize("layout", ["NHWC", "CHW", "NCW", "HWCN", "C"])
@pytest.mark.parametrize("binary", [True, False])
def test_v2_takes_a_layout(small_server, layout, binary):
    x = nchw_tensor(layout)
    with triton.InferenceServerClient(f"127.0.0.1:{small_server.port}") as client:
        result = client.infer(
            "lrn",
            [given("input", arranged(x, layout), binary)],
            outputs=[triton.InferRequestedOutput("output", binary)],
            parameters=SCALARS | {"Layout": layout},
        )
    oracle.check(as_nchw(result.as_numpy("output"), layout, x), x, 3, **STRONG)


@pytest.mark.parametrize(
    ("query", "layout", "size", "options"),
    [
        ("Preset=tensorflow&depth_radius=2&alpha=0.5", "NHWC", 5, {"alpha": 2.5, "beta": 0.5}),
        ("preset=TensorFlow&depth_radius=1&layout=nchw", "NCHW", 3, {"alpha": 3, "beta": 0.5}),
        (
            "Preset=pytorch&size=4&k=2&alpha=1",
            "NCHW",
            4,
            {"alpha": 1, "bias": 2, "even_window": "BEHIND"},
        ),
        (
            "Preset=openvino&axes=2,3&size=3&alpha=3&beta=1&bias=1",
            "NCHW",
            3,
            {"alpha": 1, "beta": 1, "cross_channel": False},
        ),
    ],
)
def test_presets_take_their_frameworks_arguments(small_server, query, layout, size, options):
    result = np.load(io.BytesIO(post_npy(small_server, query, arranged(X, layout)).content))
    oracle.check(as_nchw(result, layout, X), X, size, **options)


@pytest.mark.parametrize(
    ("query", "array", "words"),
    [
        ("LocalSize=3", X[0], "CHW for one image, or NCW"),
        ("LocalSize=3&Layout=CHW", X, "expected 3 dimensions"),
        ("LocalSize=3&Layout=NHW", X[0], "Layout: expected C"),
        ("LocalSize=3&Layuot=NHWC", X, "nearest known one is Layout"),
        ("LocalSize=3&k=2", X, "preset pytorch"),
        ("Preset=keras", X, "Preset: expected one of"),
        ("Preset=pytorch", X, "size"),
        ("Preset=pytorch&size=3&Alpha=1", X, "takes size, alpha, beta, k, found 'Alpha'"),
        ("Preset=pytorch&size=x", X, "size: expected a whole number"),
        ("Preset=onnx&preset=onnx&size=3", X, "twice"),
    ],
)
def test_refusals(small_server, query, array, words):
    assert_problem(post_npy(small_server, query, array), 422, words)


def infer(server, parameters, header=None, query=None):
    inputs = [{"name": "input", "shape": X.shape, "datatype": "FP32", "data": X.tolist()}]
    headers = {} if header is None else {"LRN-Descriptor": json.dumps(header)}
    body = {"parameters": parameters, "inputs": inputs}
    return server.http.post(INFER, json=body, headers=headers, params=query)


@pytest.mark.parametrize(
    "arguments",
    [
        (None, SCALARS),
        ({"LocalSize": 3, "Bias": 1.5}, {"alpha": 2.5}),
        ({"Preset": "onnx"}, {"size": 3, "alpha": 2.5, "bias": 1.5}),
        (SCALARS | {"content_type": "np"}, None, "trace=1"),
    ],
)
def test_v2_parameters_in_the_request_and_the_header(small_server, arguments):
    data = infer(small_server, *arguments).json()["outputs"][0]["data"]
    oracle.check(np.array(data, "f4").reshape(X.shape), X, 3, **STRONG)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((SCALARS, {"local_size": 3}), "given twice"),
        ((SCALARS, [1]), "JSON object"),
        ((SCALARS, None, "Alpha=7"), "query: 'Alpha'"),
        ((SCALARS, None, "layout=NHWC"), "query: 'layout'"),
        (({"Preset": ["onnx"]},), "Preset: expected one of"),
        (({"Preset": "cudnn", "k": None},), "expected a number"),
    ],
)
def test_v2_refusals(small_server, arguments, words):
    response = infer(small_server, *arguments)
    assert response.status_code == 400
    assert words in response.json()["error"]
