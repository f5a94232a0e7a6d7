"""The OpenAPI document under a linter, and through the clients that generators make of it."""

import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.servers import ROOT, running_server

pytestmark = pytest.mark.peers

DOCUMENT = ROOT / "openapi" / "openapi.json"
PACKAGES = (
    "@redocly/cli@2.83.0",
    "openapi-fetch@0.17.0",
    "openapi-typescript@7.13.0",
    "typescript@5.9.3",
)
QUIET = {
    "REDOCLY_TELEMETRY": "off",
    "REDOCLY_SUPPRESS_UPDATE_NOTICE": "true",
    "npm_config_update_notifier": "false",
}
CALLER = """
import createClient from "openapi-fetch";
import type { paths } from "./api.js";

const client = createClient<paths>({ baseUrl: "SERVER" });
const scalars = { LocalSize: 2, Alpha: 1, Beta: 1, Bias: 0 };
const descriptor = { InputTensor: { Sizes: [1, 3, 1, 1] }, ...scalars };

const { data } = await client.POST("/lrn", { body: { descriptor, input: [1, 2, 4] } });
const size: number | undefined = data?.descriptor.LocalSize;
const { error } = await client.POST("/lrn", { body: { descriptor, input: [1] } });
const inferred = await client.POST("/v2/models/{model}/infer", {
  params: { path: { model: "lrn" } },
  body: {
    parameters: scalars,
    inputs: [{ name: "input", shape: [1, 3, 1, 1], datatype: "FP32", data: [1, 2, 4] }],
  },
});
// @ts-expect-error: the reply has a type, and that has no such field
data?.input;
console.log(JSON.stringify([size, data?.output, error?.code, inferred.data?.outputs[0].data]));
"""


@pytest.fixture(scope="module")
def server():
    with running_server(backend="numpy") as running:
        yield running


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the JavaScript tools installed."""
    if not shutil.which("npm"):
        pytest.skip("needs Node.js and npm")
    folder = tmp_path_factory.mktemp("node")
    (folder / "package.json").write_text("{}")
    run(folder, "npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", *PACKAGES)
    return folder


def run(folder, program, *arguments):
    found = shutil.which(program, path=folder / "node_modules" / ".bin") or shutil.which(program)
    done = subprocess.run(
        [found, *arguments], cwd=folder, env=os.environ | QUIET, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_redoclys_recommended_rules(project):
    report = json.loads(run(project, "redocly", "lint", "--format=json", DOCUMENT))
    assert [each["ruleId"] for each in report["problems"]] == ["info-license"]


def test_a_typescript_client_needs_no_cast(project, server):
    run(project, "openapi-typescript", DOCUMENT, "-o", "api.d.ts")
    (project / "caller.mts").write_text(CALLER.replace("SERVER", server.url))
    run(project, "tsc", "--strict", "--target", "es2022", "--module", "nodenext", "caller.mts")
    output = pytest.approx([0.4, 0.2, 0.5])
    assert json.loads(run(project, "node", "caller.mjs")) == [2, output, "invalid_tensor", output]


def test_a_python_client_reads_json_as_json_and_bytes_as_bytes(server, tmp_path, monkeypatch):
    pytest.importorskip("openapi_python_client")
    generate = ("generate", "--path", DOCUMENT, "--meta", "none", "--output-path", "generated")
    run(tmp_path, sys.executable, "-m", "openapi_python_client", *generate)
    monkeypatch.syspath_prepend(tmp_path)
    from generated import Client, models, types
    from generated.api.operator import lrn, lrn_binary

    tensor = models.TensorDescriptor(sizes=[1, 3, 1, 1])
    descriptor = models.LrnDescriptor(tensor, local_size=2, alpha=1, beta=1, bias=0)
    x, expected = np.array([1, 2, 4], "<f4"), pytest.approx([0.4, 0.2, 0.5])
    with Client(server.url) as client:
        reply = lrn.sync(client=client, body=models.LrnBody(descriptor, x.tolist()))
        assert (reply.descriptor.local_size, reply.output) == (2, expected)
        body, text = types.File(io.BytesIO(x.tobytes())), json.dumps(descriptor.to_dict())
        file = lrn_binary.sync(client=client, body=body, lrn_descriptor=text)
        assert np.frombuffer(file.payload.read(), "<f4").tolist() == expected
