"""Requests built by hand, with none of the SDK's code."""

import base64
import http.client
import io
import json

import numpy as np

SCALARS = {"LocalSize": 3, "Alpha": 2.5, "Beta": 0.75, "Bias": 1.5}  # samples.STRONG, at size 3
BINARY = "application/octet-stream"


def descriptor(x, **fields):
    return {"InputTensor": {"DataType": x.dtype.name.upper(), "Sizes": x.shape}} | SCALARS | fields


def binary_headers(description):
    return {"Content-Type": BINARY, "LRN-Descriptor": json.dumps(description)}


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def encode(form, *inputs):
    """Arguments for httpx's post."""
    x, names = inputs[0], ("input", "input_gradient")
    url = "/lrn/grad" if len(inputs) == 2 else "/lrn"
    if form == "binary":
        content = b"".join(each.tobytes() for each in inputs)
        return {"url": url, "content": content, "headers": binary_headers(descriptor(x))}
    if form == "npy":
        headers = {"Content-Type": "application/x-npy"}
        return {
            "url": url,
            "content": b"".join(map(npy, inputs)),
            "headers": headers,
            "params": SCALARS,
        }
    convert = {
        "base64": lambda each: base64.b64encode(each.tobytes()).decode(),
        "flat": lambda each: each.ravel().tolist(),
        "nested": lambda each: each.tolist(),
    }[form]
    body = {"descriptor": descriptor(x)} | dict(zip(names, map(convert, inputs), strict=False))
    return {
        "url": url,
        "content": json.dumps(body).encode(),
        "headers": {"Content-Type": "application/json"},
    }


def decode(form, response, like):
    assert response.status_code == 200, response.text
    if form == "npy":
        return np.load(io.BytesIO(response.content))
    data = response.content
    if form != "binary":
        value = response.json()[
            "output_gradient" if response.url.path.endswith("grad") else "output"
        ]
        if form != "base64":
            array = np.array(value, like.dtype)
            return array if form == "nested" else array.reshape(like.shape)
        data = base64.b64decode(value, validate=True)
    return np.frombuffer(data, like.dtype).reshape(like.shape)


def head(x, **more):
    """The start of a binary request, for a bare socket."""
    fields = {"Host": "test", "Content-Length": x.nbytes} | binary_headers(descriptor(x)) | more
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"POST /lrn HTTP/1.1\r\n{lines}\r\n".encode()


def read_reply(connection):
    """The status, headers and body that come next on a bare socket."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.headers, response.read()


def assert_problem(response, status, *words):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert problem["status"] == status
    if title := {413: "Content Too Large", 422: "Unprocessable Content"}.get(status):
        assert problem["title"] == title  # on every version of Python
    for word in words:
        assert word in problem["detail"]
