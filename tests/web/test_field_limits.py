"""Limits on single fields of a descriptor or a header. The app runs in this process."""

import pytest

from service.api import Settings, create_app
from tests import requests
from tests.core.test_limits import in_chunks
from tests.requests import SCALARS, assert_problem, descriptor
from tests.samples import tensor
from tests.web.test_embedding import caller

X = tensor((1, 4, 2, 2))


@pytest.fixture(scope="module")
def call():
    return caller(create_app(Settings(backend="numpy", max_tensor_bytes=100, max_body_bytes=1000)))


def with_output(call, **fields):
    headers = requests.binary_headers(descriptor(X, OutputTensor=fields))
    return call("POST", "/lrn", content=X.tobytes(), headers=headers)


def test_padding_counts_for_a_tensors_size(call):
    assert len(with_output(call, TotalTensorSizeInBytes=100).content) == 100
    assert_problem(with_output(call, TotalTensorSizeInBytes=104), 413, "LRN_MAX_TENSOR_BYTES")


@pytest.mark.parametrize(
    ("field", "right", "wrong"), [("GuaranteedBaseOffsetAlignment", 4, 2), ("Flags", 1, 2)]
)
def test_a_field_that_changes_no_result_is_still_checked(call, field, right, wrong):
    assert with_output(call, **{field: right}).status_code == 200
    assert_problem(with_output(call, **{field: wrong}), 422, field)


def test_output_strides_that_take_long_to_check_are_refused(call):
    strides = [3537624730, 3424126533, 3800751548, 1639568182]
    tensors = {"InputTensor": {"Sizes": [100] * 4}, "OutputTensor": {"Strides": strides}}
    assert_problem(call("POST", "/lrn/validate", json=tensors | SCALARS), 413, "intricately")


def test_a_npy_file_of_a_later_version_than_3_is_refused(call):
    body = bytearray(requests.npy(X, (3, 0)))
    assert call("POST", "/lrn", content=bytes(body), params=SCALARS).status_code == 200
    body[6] = 4
    assert_problem(call("POST", "/lrn", content=bytes(body), params=SCALARS), 400, "version")


def test_the_json_of_a_chunked_inference_cannot_claim_more_than_a_body_may_have(call):
    headers = {"Inference-Header-Content-Length": "1001"}
    refusal = call("POST", "/v2/models/lrn/infer", content=in_chunks(b"{}"), headers=headers)
    assert (refusal.status_code, "expected the length" in refusal.text) == (400, True)


@pytest.mark.parametrize(("length", "kept"), [(128, True), (129, False)])
def test_a_callers_request_id_may_have_128_characters(call, length, kept):
    reply = call("GET", "/info", headers={"X-Request-ID": "x" * length})
    assert (reply.headers["X-Request-ID"] == "x" * length) == kept
