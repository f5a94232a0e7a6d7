"""No text of a caller's causes a 500, reaches a message unescaped, or spoils a later reply."""

import json
import os
import sys
from urllib.parse import quote

import pytest

from tests.regions import FOLDER, new_name, registered
from tests.requests import SCALARS, descriptor, npy
from tests.samples import tensor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

X = tensor((1, 3, 1, 1))
STATUS = "/v2/systemsharedmemory/status"
TEXTS = ["\ud83d", "a\udcff", "\0", "\x1b[2J\r\n", "\U0001f600", "", "/", "x" * 5000]


@pytest.fixture
def server(numpy_server):
    return numpy_server


def with_text(value, text):
    """Every copy of a JSON value that has `text` in place of one key or one value."""
    yield text
    if isinstance(value, dict):
        for key, child in value.items():
            yield {text if each == key else each: value[each] for each in value}
            yield from (value | {key: changed} for changed in with_text(child, text))
    elif isinstance(value, list) and value:
        yield from ([changed, *value[1:]] for changed in with_text(value[0], text))


def documents(region):
    shared = {"shared_memory_region": region.name, "shared_memory_byte_size": 12}
    given = {"name": "input", "shape": [1, 3, 1, 1], "datatype": "FP32", "parameters": shared}
    return {
        "/lrn": {"descriptor": descriptor(X), "input": region.at(0), "output": region.at(12)},
        "/lrn/validate": {"Type": "LOCAL_RESPONSE_NORMALIZATION", "Desc": descriptor(X)},
        "/v2/models/lrn/infer": {
            "id": "a",
            "parameters": {"Preset": "caffe", "norm_region": "ACROSS_CHANNELS", "Layout": "NCHW"},
            "inputs": [given],
            "outputs": [{"name": "output"}],
        },
        f"/v2/systemsharedmemory/region/{new_name()}/register": region.body,
        "/v2/cudasharedmemory/region/a/register": {"raw_handle": {"b64": "AAAA"}, "device_id": 0},
    }


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_any_text_in_any_place(server, text):
    with registered(server, 24) as region:
        for path, document in documents(region).items():
            for changed in with_text(document, text):
                response = server.http.post(path, content=json.dumps(changed))
                assert response.status_code < 500, (path, changed)
                if response.is_error:
                    message = response.json().get("detail") or response.json()["error"]
                    assert message.isprintable(), message
                    assert len(message) < 500, message
        assert server.http.get(STATUS).status_code == 200


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_any_text_in_a_query_a_path_or_a_header(server, text):
    quoted = quote(text, safe="", errors="surrogatepass")
    for query in ("{0}={0}", "LocalSize={}", "Layout={}", "Preset={}", "Preset=onnx&{0}={0}"):
        url = "/lrn?" + query.format(quoted)
        assert server.http.post(url, content=npy(X)).status_code in (413, 422)
    for path in ("/v2/models/x{}", "/v2/systemsharedmemory/region/x{}/status", "/docs/x{}"):
        assert server.http.get(path.format(quoted)).status_code == 404
    for name in ("LRN-Descriptor", "Content-Type", "Content-Encoding", "X-Request-ID"):
        response = server.http.post("/lrn", headers={name: b"\xff" + quoted.encode()})
        assert response.status_code in (400, 415)


def test_an_id_comes_back_whole_or_is_refused(server):
    given = {"name": "input", "shape": X.shape, "datatype": "FP32", "data": X.tolist()}

    def infer(text):
        body = json.dumps({"id": text, "parameters": SCALARS, "inputs": [given]})
        return server.http.post("/v2/models/lrn/infer", content=body)

    assert infer("\U0001f600 \\ud83d").json()["id"] == "\U0001f600 \\ud83d"
    assert infer("\ud83d").status_code == 400
    assert "lone surrogate" in infer("\ud83d").json()["error"]


@pytest.mark.parametrize(("name", "suffix"), [("a", "\udcff"), ("%ED%A0%BD", ""), ("%FF", "")])
def test_a_regions_name_and_key_must_be_unicode(server, name, suffix):
    file = FOLDER / (new_name() + suffix)
    file.write_bytes(os.urandom(8))
    try:
        body = json.dumps({"key": file.name, "byte_size": 8})
        response = server.http.post(f"/v2/systemsharedmemory/region/{name}/register", content=body)
        assert response.status_code == 400
        assert server.http.get(STATUS).status_code == 200
    finally:
        file.unlink()
