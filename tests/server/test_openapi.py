import json
import subprocess
import sys

import pytest

from service.errors import SERVER_ERRORS
from tests.servers import ROOT

DOCUMENT = json.loads((ROOT / "openapi" / "openapi.json").read_text())
EXAMPLES = [
    pytest.param(path, example["value"], id=f"{path} {name}")
    for path, operations in DOCUMENT["paths"].items()
    if "post" in operations and "sharedmemory" not in path  # those need the caller's memory
    for name, example in operations["post"]["requestBody"]["content"]["application/json"][
        "examples"
    ].items()
]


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
    assert beta["description"] == "By default 0.75."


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
    run = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{small_server.url}/openapi.json"),
            *("--seed=1", "--max-examples=30", "--checks=all", f"--exclude-checks={unknowable}"),
            *("--phases=examples,coverage,fuzzing", "--suppress-health-check=all", "--no-color"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
