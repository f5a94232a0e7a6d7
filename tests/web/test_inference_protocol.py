"""The Open Inference Protocol, through the unmodified tritonclient and by hand."""

import json

import numpy as np
import pytest
import tritonclient.http as triton

from tests import oracle
from tests.requests import SCALARS
from tests.samples import STRONG, tensor

X = tensor((2, 6, 5, 5))
INFER = "/v2/models/lrn/infer"


@pytest.fixture
def server(numpy_server):
    return numpy_server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def given(name, array, binary=True):
    described = triton.InferInput(name, list(array.shape), triton.np_to_triton_dtype(array.dtype))
    return described.set_data_from_numpy(array, binary_data=binary)


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("lrn", "1")
    assert not client.is_model_ready("lrn", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert [each["name"] for each in client.get_model_metadata("lrn_grad")["inputs"]] == [
        "input",
        "input_gradient",
    ]
    assert client.get_model_config("lrn")["output"][0]["name"] == "output"


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize(
    ("dtype", "binary_in", "binary_out"),
    [
        ("f4", True, True),
        ("f4", True, False),
        ("f4", False, True),
        ("f4", False, False),
        ("f2", True, True),
    ],
)
def test_inference(client, dtype, binary_in, binary_out, compression):
    x = tensor((1, 31, 41, 41), dtype)
    result = client.infer(
        "lrn",
        [given("input", x, binary_in)],
        outputs=[triton.InferRequestedOutput("output", binary_out)],
        parameters=SCALARS,
        request_id="null",
        sequence_id=3,
        priority=1,
        timeout=10**6,
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    oracle.check(result.as_numpy("output"), x, 3, **STRONG)
    assert result.get_response()["id"] == "null"


@pytest.mark.parametrize("binary", [True, False])
def test_the_gradient_with_inputs_in_any_order(client, binary):
    g = tensor(X.shape, seed=1)
    inputs = [given("input_gradient", g), given("input", X, binary)]
    result = client.infer("lrn_grad", inputs, "1", parameters=SCALARS | {"CrossChannel": False})
    oracle.check(result.as_numpy("output_gradient"), X, 3, g, **STRONG, cross_channel=False)


@pytest.mark.parametrize(
    ("model", "inputs", "parameters", "words"),
    [
        ("alexnet", [given("input", X)], SCALARS, "expected lrn or lrn_grad"),
        ("lrn", [given("input", X)], {}, "LocalSize: required"),
        ("lrn", [given("input", X)], SCALARS | {"Alfa": 1}, "nearest known one is Alpha"),
        ("lrn", [given("x", X)], SCALARS, "inputs: expected"),
        ("lrn", [given("input", X[0])], SCALARS, "shape"),
        ("lrn", [given("input", X.astype(float))], SCALARS, "'FP32' or 'FP16'"),
        ("lrn", [given("input", X.astype("f2"), binary=False)], SCALARS, "only as binary"),
        (
            "lrn_grad",
            [given("input", X), given("input_gradient", X[:1])],
            SCALARS,
            "shape of input",
        ),
    ],
)
def test_errors_that_the_client_can_show(client, model, inputs, parameters, words):
    with pytest.raises(triton.InferenceServerException, match=words):
        client.infer(model, inputs, parameters=parameters)


def test_nested_data_gets_flat_data_back(server):
    shape = list(map(float, X.shape))  # as some JSON writers spell whole numbers
    inputs = [{"name": "input", "shape": shape, "datatype": "FP32", "data": X.tolist()}]
    reply = server.http.post(INFER, json={"parameters": SCALARS, "inputs": inputs}).json()
    oracle.check(np.array(reply["outputs"][0]["data"], "f4").reshape(X.shape), X, 3, **STRONG)


@pytest.mark.parametrize(
    ("prefix_error", "data"),
    [(0, X.tobytes()[:-1]), (0, X.tobytes() + b"!"), (1, X.tobytes()), (10**6, b"")],
    ids=range(4),
)
def test_framing_must_be_exact(server, prefix_error, data):
    inputs = [
        {
            "name": "input",
            "shape": X.shape,
            "datatype": "FP32",
            "parameters": {"binary_data_size": X.nbytes},
        }
    ]
    prefix = json.dumps({"parameters": SCALARS, "inputs": inputs}).encode()
    headers = {"Inference-Header-Content-Length": str(len(prefix) + prefix_error)}
    response = server.http.post(INFER, content=prefix + data, headers=headers)
    assert (response.status_code, response.headers["content-type"]) == (400, "application/json")
    assert list(response.json()) == ["error"]


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("with_json", [True, False])
def test_binary_data_without_the_jsons_length(server, with_json, size):
    x = tensor((size, 6, 8, 8))
    body, length = triton.InferenceServerClient.generate_request_body([given("input", x)])
    response = server.http.post(INFER, content=body if with_json else body[length:])
    assert response.status_code == 400
    assert response.json()["error"].startswith("Inference-Header-Content-Length: missing")


def test_the_servers_metadata_with_a_trailing_slash(server):
    assert server.http.get("/v2/").json() == server.http.get("/v2").json()


def test_limits_and_unknown_routes_use_the_protocols_errors(small_server):
    with triton.InferenceServerClient(f"127.0.0.1:{small_server.port}") as client:
        with pytest.raises(triton.InferenceServerException, match="LRN_MAX_TENSOR_BYTES"):
            client.infer(
                "lrn",
                [given("input", np.zeros((1, 96, 55, 55), "f4"))],
                parameters=SCALARS,
                request_compression_algorithm="gzip",
            )
        with pytest.raises(triton.InferenceServerException, match="no route"):
            client.get_model_repository_index()
