import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service import errors
from service.spec import jsontext
from service.spec.descriptor import LrnDescriptor, LrnGradDescriptor, parse_either
from service.spec.tensor_descriptor import TensorDescriptor

TENSOR = {"DataType": "FLOAT32", "Sizes": [1, 3, 2, 2]}
PLAIN = {"InputTensor": TENSOR, "LocalSize": 5}
NORMALISED = {
    "InputTensor": TENSOR,
    "OutputTensor": TENSOR,
    "CrossChannel": True,
    "LocalSize": 5,
    "Alpha": 0.0001,
    "Beta": 0.75,
    "Bias": 1,
    "EvenWindow": "AHEAD",
    "CrossChannelRegion": "CHANNELS",
}


def with_input(**fields):
    return PLAIN | {"InputTensor": TENSOR | fields}


@pytest.mark.parametrize(
    "document",
    [
        PLAIN,
        NORMALISED,
        {"input_tensor": {"data_type": "float32", "sizes": [1.0, 3, 2, 2]}, "local_size": 5.0},
        {"INPUTTENSOR": TENSOR, "localSize": 5, "crosschannel": 1, "even_window": "ahead"},
        with_input(DataType=1, Strides=[], DimensionCount=4, TotalTensorSizeInBytes=0, Flags=0),
        with_input(
            DataType="DML_TENSOR_DATA_TYPE_FLOAT32", Strides=None, Flags="DML_TENSOR_FLAG_NONE"
        ),
        PLAIN | {"InputTensor": {"Type": "DML_TENSOR_TYPE_BUFFER", "Desc": TENSOR}},
        PLAIN | {"OutputTensor": {"type": "buffer", "desc": TENSOR}},
        PLAIN | {"OutputTensor": None},
        {"type": "DML_OPERATOR_LOCAL_RESPONSE_NORMALIZATION", "desc": PLAIN},
        {"Type": "local_response_normalization", "Desc": PLAIN, "executionFlags": 0},
        {"type": "LOCAL_RESPONSE_NORMALIZATION", "desc": PLAIN, "bindings": {"InputTensor": "x"}},
        {"type": "LOCAL_RESPONSE_NORMALIZATION", "executionFlags": "NONE", "bindings": {}} | PLAIN,
    ],
)
def test_every_spelling_is_the_same_descriptor(document):
    assert parse_either(document).normalised() == NORMALISED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_encoding_is_the_same_descriptor(encoding):
    data = json.dumps(PLAIN, indent=2).replace("\n", "\r\n").encode(encoding)
    assert parse_either(jsontext.parse_bytes(data, "file")).normalised() == NORMALISED


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ([], "descriptor: expected a JSON object"),
        ({"LocalSize": 5}, "InputTensor: required"),
        ({"InputTensor": TENSOR}, "LocalSize: required"),
        (PLAIN | {"Alfa": 1}, "'Alfa'; the nearest known one is Alpha"),
        (PLAIN | {"local_size": 5}, "LocalSize is given twice"),
        *(
            (PLAIN | {"LocalSize": each}, "LocalSize: expected")
            for each in (0, 2.5, True, "5", 2**32, None)
        ),
        (PLAIN | {"Beta": "0,75"}, "Beta: .*'0,75'.*decimal point"),
        *((PLAIN | {"Alpha": each}, "Alpha: ") for each in (1e39, 10**400, float("nan"), False)),
        (PLAIN | {"CrossChannel": 2}, "CrossChannel: "),
        (PLAIN | {"EvenWindow": "LEFT"}, "AHEAD or BEHIND"),
        (PLAIN | {"CrossChannel": False, "CrossChannelRegion": "VOLUME"}, "needs CrossChannel"),
        (with_input(Sizes=[3, 2, 2]), "InputTensor.Sizes: .*exactly 4.*found 3"),
        (with_input(Sizes=[1, 0, 2, 2]), "InputTensor.Sizes: .*found 0"),
        (with_input(Sizes=[2**32 - 1] * 4), "Sizes"),
        (with_input(DataType="FLOAT64"), "FLOAT32 or FLOAT16"),
        (with_input(DataType=True), "DataType"),
        (with_input(DimensionCount=5), "DimensionCount"),
        (with_input(Strides=[1, -1, 1, 1]), "Strides"),
        (with_input(Stride=[]), "InputTensor: .*nearest known one is Strides"),
        (with_input(TotalTensorSizeInBytes=44), "extent, 48, found 44"),
        (with_input(GuaranteedBaseOffsetAlignment=24), "power of two"),
        (PLAIN | {"OutputTensor": TENSOR | {"DataType": 2}}, "OutputTensor.DataType"),
        (PLAIN | {"OutputTensor": TENSOR | {"Sizes": [1, 3, 4, 1]}}, "OutputTensor.Sizes"),
        (PLAIN | {"OutputTensor": TENSOR | {"Strides": [99, 0, 20, 1]}}, "share an address"),
        ({"type": "DML_OPERATOR_CONVOLUTION", "desc": PLAIN}, "Type: expected LOCAL_RESPONSE"),
    ],
)
def test_refusals_name_the_field(document, words):
    with pytest.raises(errors.InvalidDescriptorError, match=words):
        LrnDescriptor.parse(document)


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b'{"Alpha": 1, "Alpha": 2}', errors.InvalidDescriptorError),
        (b'{"Alpha": 0,75}', errors.MalformedRequestError),
        (b'{"Alpha": "\xe9"}', errors.MalformedRequestError),
        (b"[" * 17 + b"]" * 17, errors.LimitExceededError),
        (b"[" * 30000 + b"]" * 30000, errors.LimitExceededError),
        (b" " * 70000, errors.LimitExceededError),
    ],
    ids=range(6),
)
def test_bad_json(data, error):
    with pytest.raises(error):
        jsontext.parse_bytes(data, "descriptor")


def test_byte_lengths():
    odd = {"DataType": "FLOAT16", "Sizes": [1, 3, 1, 1]}
    summary = parse_either(
        {
            "InputTensor": odd | {"Strides": [0, 2, 0, 0], "TotalTensorSizeInBytes": 64},
            "OutputTensor": odd,
            "LocalSize": 1,
        }
    ).summary()
    assert (summary["input_bytes"], summary["output_bytes"]) == (64, 6)
    assert summary["accepted_bytes"] == {"input": [10, 12, 64]}


def test_a_gradient_descriptor_is_recognised():
    for document in (
        PLAIN | {"InputGradientTensor": TENSOR},
        {"type": "DML_OPERATOR_LOCAL_RESPONSE_NORMALIZATION_GRAD", "desc": PLAIN},
    ):
        assert isinstance(parse_either(document), LrnGradDescriptor)
        assert parse_either(document).summary()["output_gradient_bytes"] == 48


@settings(max_examples=500)
@given(sizes=st.tuples(*[st.integers(1, 4)] * 4), strides=st.tuples(*[st.integers(0, 40)] * 4))
def test_overlap_is_found_exactly(sizes, strides):
    addresses = [np.dot(index, strides) for index in itertools.product(*map(range, sizes))]
    tensor = TensorDescriptor.model_validate({"Sizes": sizes, "Strides": strides})
    assert tensor.overlaps_itself() == (len(set(addresses)) < len(addresses))
