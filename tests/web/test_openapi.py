import json
import subprocess
import sys

import pytest

from service.errors import SERVER_ERRORS
from tests import oracle, requests
from tests.samples import STRONG, tensor
from tests.servers import ROOT

DOCUMENT = json.loads((ROOT / "openapi" / "openapi.json").read_text())
EXAMPLES = [
    pytest.param(path, example["value"], id=f"{path} {name}")
    for path, operations in DOCUMENT["paths"].items()
    if "post" in operations and "sharedmemory" not in path  # those need the caller's memory
    for body in operations["post"]["requestBody"]["content"].values()
    for name, example in body.get("examples", {}).items()
]
OPERATIONS = [each for operations in DOCUMENT["paths"].values() for each in operations.values()]


@pytest.fixture
def server(numpy_server):
    return numpy_server


def test_the_stored_document_is_current(server):
    assert server.http.get("/openapi.json").json() == DOCUMENT, "run scripts/write_openapi.py"
    codes = DOCUMENT["components"]["schemas"]["Problem"]["properties"]["code"]["enum"]
    assert codes == [error.code for error in SERVER_ERRORS]


def test_no_request_field_has_a_default_which_generators_would_make_required():
    for name in ("LrnDescriptor", "LrnGradDescriptor", "TensorDescriptor", "InferRequest"):
        fields = DOCUMENT["components"]["schemas"][name]["properties"]
        assert [field for field, schema in fields.items() if "default" in schema] == []
    beta = DOCUMENT["components"]["schemas"]["LrnDescriptor"]["properties"]["Beta"]
    assert beta["description"].endswith(" By default 0.75.")


def test_each_operation_has_one_form_so_that_generators_can_type_it():
    for operation in OPERATIONS:
        for body in (operation.get("requestBody", {}), *operation["responses"].values()):
            assert len(body.get("content", {})) <= 1, operation["operationId"]


def test_each_parameter_says_what_it_means():
    for operation in OPERATIONS:
        texts = [each["description"] for each in operation.get("parameters", [])]
        assert len(set(texts)) == len(texts)
        assert not any(text.startswith("By default") for text in texts)


@pytest.mark.parametrize("form", ["binary", "npy"])
@pytest.mark.parametrize("count", [1, 2])
def test_each_forms_own_path(server, form, count):
    inputs = [tensor((1, 5, 2, 2), seed=seed) for seed in range(count)]
    request = requests.encode(form, *inputs)
    response = server.http.post(**request | {"url": f"{request['url']}/{form}"})
    described = DOCUMENT["paths"][response.url.path]["post"]["responses"]["200"]["content"]
    assert list(described) == [response.headers["Content-Type"]]
    oracle.check(requests.decode(form, response, inputs[0]), inputs[0], 3, *inputs[1:], **STRONG)


@pytest.mark.parametrize(("path", "body"), EXAMPLES)
def test_every_example_works(server, path, body):
    assert server.http.post(path.format(model="lrn", version=1), json=body).status_code == 200


def test_the_docs_page_needs_no_other_host(server):
    page = server.http.get("/docs").text
    assert "://" not in page
    assert server.http.get("/docs/swagger-ui-bundle.js").status_code == 200


@pytest.mark.slow
def test_schemathesis_finds_no_fault(small_server, tmp_path):
    # A schema cannot say that a payload's length must fit the descriptor, nor list every accepted
    # spelling, so which requests are accepted is left to the other tests.
    unknowable = "positive_data_acceptance,negative_data_rejection"
    # It cannot write .npy files. Regions are off on this server, and a version adds only a path.
    skipped = "/npy$|sharedmemory/region|/versions/"
    run = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{small_server.url}/openapi.json"),
            *("--seed=1", "--max-examples=30", "--checks=all", f"--exclude-checks={unknowable}"),
            *("--phases=examples,coverage,fuzzing", "--suppress-health-check=all", "--no-color"),
            f"--exclude-path-regex={skipped}",
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
