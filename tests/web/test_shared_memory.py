"""Tensors by reference, in system and CUDA regions, through /lrn and /v2."""

import base64
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.http as triton

from service.core.regions import MAX_REGIONS
from tests import oracle
from tests.core.faults import FAULTY
from tests.regions import FOLDER, new_name, register, registered, shared_file
from tests.requests import SCALARS, assert_problem, descriptor
from tests.samples import STRONG, tensor
from tests.servers import LRN, ROOT, running_server, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
kinds = pytest.mark.parametrize("kind", ["system", pytest.param("cuda", marks=pytest.mark.gpu)])

X, G = tensor((2, 6, 5, 7)), tensor((2, 6, 5, 7), seed=1)
ALLOWED = "https://app.example"


@pytest.fixture(scope="module")
def strict():
    with running_server(
        backend="numpy",
        shared_memory=True,
        shared_memory_bytes="1MiB",
        cors_origins=f"{ALLOWED},*",
    ) as server:
        yield server


def post(server, x=X, fields=(), headers=None, **tensors):
    body = {"descriptor": descriptor(x, **dict(fields))} | tensors
    return server.http.post(
        "/lrn/grad" if "input_gradient" in body else "/lrn", json=body, headers=headers
    )


def succeeded(response):
    assert response.status_code == 200, response.text
    return response.json()


def assert_refused(response, status, *words):
    assert response.status_code == status, response.text
    assert all(word in response.json()["error"] for word in words), response.text


def mappings(server, name):
    return sum(name in each.path for each in psutil.Process(server.process.pid).memory_maps())


@kinds
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_tritonclient_with_its_own_regions(server, kind, dtype):
    x, name = tensor((2, 48, 55, 55), dtype), new_name()
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert f"{kind}_shared_memory" in client.get_server_metadata()["extensions"]
        if kind == "system":
            import tritonclient.utils.shared_memory as shm

            handle = shm.create_shared_memory_region(name, f"/{name}", 2 * x.nbytes + 64)
            client.register_system_shared_memory(name, f"/{name}", 2 * x.nbytes + 64)
        else:
            import tritonclient.utils.cuda_shared_memory as shm

            handle = shm.create_shared_memory_region(name, 2 * x.nbytes + 64, 0)
            client.register_cuda_shared_memory(
                name, shm.get_raw_handle(handle), 0, 2 * x.nbytes + 64
            )
        try:
            shm.set_shared_memory_region(handle, [x])
            given = triton.InferInput("input", x.shape, triton.np_to_triton_dtype(x.dtype))
            given.set_shared_memory(name, x.nbytes)
            wanted = triton.InferRequestedOutput("output")
            wanted.set_shared_memory(name, x.nbytes + 64, x.nbytes)
            reply = client.infer("lrn", [given], outputs=[wanted], parameters=SCALARS)
            described = reply.get_output("output")
            assert (described["shape"], "data" in described) == (list(x.shape), False)
            result = shm.get_contents_as_numpy(handle, x.dtype, (2, *x.shape))[1].copy()
            oracle.check(result, x, 3, **STRONG)
            travelled = client.infer("lrn", [given], parameters=SCALARS).as_numpy("output")
            oracle.check(travelled, x, 3, **STRONG)
            status = getattr(client, f"get_{kind}_shared_memory_status")
            assert [each["byte_size"] for each in status(name)] == [2 * x.nbytes + 64]
            assert status(name)[0] in status()
            getattr(client, f"unregister_{kind}_shared_memory")()
            assert status() == []
        finally:
            shm.destroy_shared_memory_region(handle)


@kinds
@pytest.mark.parametrize("beta", [0.75, 0])
def test_every_mix_of_forms(server, kind, beta):
    with registered(server, 1 << 14, kind) as region, registered(server, 1 << 14) as host:
        forms = {
            "region": lambda at, array: region.write(at, array),
            "host": lambda at, array: host.write(at, array),
            "base64": lambda _, array: base64.b64encode(array).decode(),
            "numbers": lambda _, array: array.tolist(),
        }
        for first, second, last in product(forms, ("region", "host"), (region, host, None)):
            tensors = {"input": forms[first](0, X), "input_gradient": forms[second](4100, G)}
            if last:
                tensors["output_gradient"] = last.write(8192, np.zeros_like(X))
            reply = succeeded(post(server, X, {"Beta": beta}, **tensors))["output_gradient"]
            if last:
                assert reply == tensors["output_gradient"]
                result = last.array(8192, X)
            elif first == "numbers":
                result = np.array(reply, X.dtype)
            else:
                result = np.frombuffer(base64.b64decode(reply), X.dtype).reshape(X.shape)
            oracle.check(result, X, 3, G, **STRONG | {"beta": beta})


@kinds
@pytest.mark.parametrize("numbers", [False, True])
def test_any_strides_and_only_the_outputs_elements_are_written(server, kind, numbers):
    strides = {"InputTensor": [0, 1, 42, 6], "OutputTensor": [600, 100, 20, 2]}
    fields = {name: {"Sizes": X.shape, "Strides": each} for name, each in strides.items()}
    x, steps = np.broadcast_to(X[:1], X.shape), [4 * each for each in strides["OutputTensor"]]
    with registered(server, 1 << 14, kind) as region:
        region.write(0, np.full(1 << 12, 7, "f4"))
        source = region.write(0, X[0].transpose(1, 2, 0))
        before = region.read()
        given = x.tolist() if numbers else source
        succeeded(post(server, X, fields, input=given, output=region.at(4096)))
        result = region.array(4096, X, steps)
        oracle.check(result, x, 3, **STRONG)
        np.ndarray(X.shape, X.dtype, before, 4096, steps)[...] = result
        np.testing.assert_array_equal(region.read(), before)


@kinds
@pytest.mark.parametrize("shift", [0, 140, -4])
def test_the_output_may_overlap_the_input_under_another_name(server, kind, shift):
    x = tensor((3, 32, 55, 55))
    with registered(server, x.nbytes + 8192, kind) as region:
        alias = new_name()
        assert register(server, alias, kind, **region.body).status_code == 200
        output = {"region": alias, "offset": 4096 + shift}
        succeeded(post(server, x, input=region.write(4096, x), output=output))
        server.http.post(f"/v2/{kind}sharedmemory/region/{alias}/unregister")
        oracle.check(region.array(4096 + shift, x), x, 3, **STRONG)
        succeeded(post(server, x, input=region.write(0, x), output=region.at(0)))  # still mapped
        oracle.check(region.array(0, x), x, 3, **STRONG)


@pytest.mark.parametrize("start", [4100, 5001])
def test_the_registered_offset_counts_once(server, start):
    with shared_file(1 << 14) as (path, memory):
        memory[start + 8 :][: X.nbytes] = X.ravel().view(np.uint8)
        name, body = path.name, {"key": f"//{path.name}", "offset": start, "byte_size": 6000}
        assert register(server, name, **body).status_code == 200
        status = server.http.get(f"/v2/systemsharedmemory/region/{name}/status")
        assert status.json() == [{"name": name} | body]
        places = [{"region": name, "offset": offset} for offset in (8.0, 6000 - X.nbytes)]
        succeeded(post(server, input=places[0], output=places[1]))
        result = np.ndarray(X.shape, X.dtype, memory, start + 6000 - X.nbytes)
        oracle.check(result.copy(), X, 3, **STRONG)
        server.http.post(f"/v2/systemsharedmemory/region/{name}/unregister")


def test_it_is_off_by_default(small_server):
    assert small_server.http.get("/v2").json()["extensions"] == ["binary_tensor_data"]
    assert small_server.http.get("/info").json()["limits"]["shared_memory_bytes"] is None
    for kind in ("system", "cuda"):
        for response in (
            register(small_server, "a", kind, key="a", byte_size=1),
            small_server.http.get(f"/v2/{kind}sharedmemory/status"),
            small_server.http.post(f"/v2/{kind}sharedmemory/unregister"),
        ):
            assert_refused(response, 403, "--shared-memory")
    assert_problem(post(small_server, input={"region": "a"}), 403, "--shared-memory")


def test_a_web_page_needs_to_be_named(strict):
    rebound = {
        "Origin": f"http://evil.example:{strict.port}",
        "Host": f"evil.example:{strict.port}",
    }
    with registered(strict, X.nbytes) as region:
        for headers in ({"Origin": "https://evil.example"}, {"Origin": "null"}, rebound):
            assert_refused(register(strict, "a", headers=headers, **region.body), 403, "Origin")
            assert_refused(
                strict.http.post("/v2/systemsharedmemory/unregister", headers=headers), 403
            )
            assert_problem(post(strict, headers=headers, input=region.at(0)), 403, "Origin")
        for origin in (ALLOWED, strict.url):
            succeeded(post(strict, headers={"Origin": origin}, input=region.at(0)))


def test_a_page_that_points_its_name_here_cannot_list_the_regions(strict):
    """A page's GET to its own origin has no Origin header."""
    for path in ("/v2/systemsharedmemory/status", "/v2/cudasharedmemory/region/a/status"):
        assert_refused(strict.http.get(path, headers={"Host": "page.example"}), 403, "Host")
    for host in ("localhost", "LOCALHOST:1", "[::1]:8000", "192.0.2.1:80"):
        succeeded(strict.http.get("/v2/systemsharedmemory/status", headers={"Host": host}))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        *(
            ({"key": key}, "no folder")
            for key in ("../../tmp/x", "a/b", "a\0", ".", "/..", "sem.a")
        ),
        ({"key": ""}, "cannot map"),
        ({"key": "lrn-test-none"}, "No such file"),
        ({"key": "x" * 300}, "too long"),
        ({"byte_size": 4097}, "which has 4096"),
        ({"offset": 1}, "which has 4096"),
        *(({"offset": bad}, "offset: ") for bad in (-1, 2**64, 0.5, "0")),
        *(({"byte_size": bad}, "byte_size: ") for bad in (0, -1, None, True)),
        ({"size": 1}, "size: "),
    ],
    ids=ascii,
)
def test_a_bad_registration_names_the_cause(strict, body, words):
    with shared_file(4096) as (path, _):
        response = register(strict, "a", **{"key": path.name, "byte_size": 4096} | body)
    assert_refused(response, 400, words)
    assert strict.http.get("/v2/systemsharedmemory/status").json() == []


def test_only_a_regular_file_is_taken(strict, tmp_path):
    (target := tmp_path / "private").write_bytes(bytes(64))
    for make in (lambda path: path.symlink_to(target), os.mkfifo, os.mkdir):
        make(path := FOLDER / new_name())
        try:
            assert_refused(register(strict, "a", key=path.name, byte_size=8), 400, "key: ")
        finally:
            (path.rmdir if path.is_dir() else path.unlink)()


def test_names(strict):
    with registered(strict, 64) as region:
        assert_refused(register(strict, region.name, **region.body), 409, "registered already")
        assert_refused(register(strict, "n" * 257, **region.body), 400, "256")
        for path in (f"region/{region.name}/unregister", "region/none/unregister", "unregister"):
            assert strict.http.post(f"/v2/cudasharedmemory/{path}").status_code == 200
        assert_refused(strict.http.get(f"/v2/cudasharedmemory/region/{region.name}/status"), 404)
        assert len(strict.http.get("/v2/systemsharedmemory/status").json()) == 1
    for handle, words in ((bytes(64), "cuda back end"), (bytes(63), "64 bytes, found 63")):
        raw = {"b64": base64.b64encode(handle).decode()}
        assert_refused(
            register(strict, "a", "cuda", raw_handle=raw, device_id=0, byte_size=8), 400, words
        )


@kinds
def test_a_bad_reference_names_the_cause(server, kind):
    with registered(server, 2 * X.nbytes, kind) as region:
        good = region.at(0)
        for tensors, status, words in [
            ({"input": {"region": "none"}}, 404, "input: no region 'none'"),
            ({"input": region.at(X.nbytes + 4)}, 422, "pass the end"),
            ({"input": good, "output": region.at(2**61)}, 422, "output: "),
            ({"input": region.at(-4)}, 422, "input.offset: "),
            ({"input": good | {"size": 4}}, 422, "input.size: "),
            ({"input": good, "output": "AAAA"}, 422, "output: "),
        ]:
            assert_problem(post(server, **tensors), status, words)
        wide = {"InputTensor": {"Sizes": X.shape, "Strides": [1000, 35, 7, 1]}}
        assert_problem(post(server, X, wide, input=good), 422, "pass the end")

        def infer(size, capacity, **more):
            shared = {"shared_memory_region": region.name, "shared_memory_byte_size": size}
            given = {"name": "input", "shape": X.shape, "datatype": "FP32", "parameters": shared}
            wanted = {
                "name": "output",
                "parameters": shared | {"shared_memory_byte_size": capacity},
            }
            body = {"parameters": SCALARS, "inputs": [given | more], "outputs": [wanted]}
            return server.http.post("/v2/models/lrn/infer", json=body)

        succeeded(infer(X.nbytes, 2 * X.nbytes))
        assert_refused(infer(X.nbytes + 4, X.nbytes), 400, "input: ", str(X.nbytes))
        assert_refused(infer(X.nbytes, X.nbytes - 1), 400, "output: ", "at least")
        assert_refused(infer(X.nbytes, 2 * X.nbytes + 1), 400, "pass the end")
        assert_refused(infer(None, X.nbytes), 400, "go together")
        assert_refused(infer(X.nbytes, X.nbytes, data=X.tolist()), 400, "either")


def test_a_file_that_has_shrunk_is_refused(strict):
    with registered(strict, 1 << 16) as region:
        os.truncate(FOLDER / region.body["key"], 10)
        assert_problem(post(strict, input=region.at(8192)), 422, "shrunk to 10")


def test_a_key_that_leads_to_another_file_is_refused(strict):
    with registered(strict, 2 * X.nbytes) as region:
        path = FOLDER / region.body["key"]
        places = {"input": region.write(0, X), "output": region.at(X.nbytes)}
        path.unlink()
        succeeded(post(strict, **places))
        oracle.check(region.array(X.nbytes, X), X, 3, **STRONG)
        path.write_bytes(bytes(2 * X.nbytes))
        assert_problem(post(strict, **places), 409, "another file")


@pytest.mark.slow
def test_regions_leave_open_files_for_connections():
    command = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *LRN, "serve")
    with (
        running_server(command, backend="numpy", shared_memory=True) as server,
        shared_file(8) as (path, _),
        ExitStack() as stack,
    ):
        for number in range(256):
            reply = register(server, f"r{number}", key=path.name, byte_size=8)
        assert_refused(reply, 413, "open files")
        for _ in range(50):
            stack.enter_context(server.connect())
        assert httpx.get(f"{server.url}/health/ready", trust_env=False).status_code == 200


@pytest.mark.slow
def test_regions_are_capped_and_nothing_leaks(strict):
    process = psutil.Process(strict.process.pid)
    with shared_file(2 << 20) as (path, _):
        too_large = register(strict, "a", key=path.name, byte_size=(1 << 20) + 1)
        assert_refused(too_large, 413, "LRN_SHARED_MEMORY_BYTES")
        before = process.num_fds()
        for number in range(MAX_REGIONS):
            assert register(strict, f"r{number}", key=path.name, byte_size=8).status_code == 200
        assert_refused(register(strict, "a", key=path.name, byte_size=8), 413, str(MAX_REGIONS))
        strict.http.post("/v2/systemsharedmemory/unregister")
        wait_until(lambda: mappings(strict, path.name) == 0 and process.num_fds() <= before)


def test_references_queue_like_other_requests_and_outlive_their_region(tmp_path):
    x, key = tensor((1, 16, 128, 128)), {"Authorization": "Bearer key"}
    settings = {"memory_budget_bytes": "16MiB", "queue_size": 1, "queue_timeout_seconds": 60}
    with running_server(
        FAULTY, backend="numpy", test_hold=tmp_path, shared_memory=True, api_key="key", **settings
    ) as server:
        assert server.http.get("/v2/systemsharedmemory/status").status_code == 401
        server.http.headers.update(key)
        with registered(server, 2 * x.nbytes) as region, ThreadPoolExecutor(20) as pool:
            places = {"input": region.write(0, x), "output": region.at(x.nbytes)}
            calls = [pool.submit(post, server, x, **places) for _ in range(20)]
            wait_until(lambda: server.metric('lrn_refusals_total{code="overloaded"}') > 0)
            server.http.post("/v2/systemsharedmemory/unregister")
            assert mappings(server, region.body["key"]) == 1
            (tmp_path / "go").touch()
            assert {200, 503} <= {each.result().status_code for each in calls} <= {200, 404, 503}
            oracle.check(region.array(x.nbytes, x), x, 3, **STRONG)
            wait_until(lambda: mappings(server, region.body["key"]) == 0)


@pytest.mark.gpu
def test_a_bad_cuda_region_harms_nobody(server):
    with registered(server, 1 << 21, "cuda") as region:
        for change, words in [
            ({"raw_handle": {"b64": base64.b64encode(bytes(64)).decode()}}, "raw_handle: "),
            ({"device_id": 5}, "device_id: "),
            ({"byte_size": (1 << 21) + 1}, "byte_size: "),
        ]:
            assert_refused(register(server, "a", "cuda", **region.body | change), 400, words)
        assert_problem(post(server, input=region.at(2)), 422, "multiple of 4")
        succeeded(post(server, input=region.write(0, X), output=region.at(4096)))
        oracle.check(region.array(4096, X), X, 3, **STRONG)


_EXPORTER = """
import httpx, os, sys, types
from tests.regions import registered
server = types.SimpleNamespace(http=httpx.Client(base_url=sys.argv[1], trust_env=False))
with registered(server, 1 << 21, "cuda") as region:
    print(region.name, flush=True)
    os._exit(0)
"""


@pytest.mark.gpu
def test_a_cuda_region_whose_owner_has_exited_harms_nobody(server):
    name = subprocess.check_output(
        [sys.executable, "-c", _EXPORTER, server.url], cwd=ROOT, text=True
    )
    place = {"region": name.strip()}
    assert post(server, input=place, output=place | {"offset": 4096}).status_code < 500
    server.http.post(f"/v2/cudasharedmemory/region/{name.strip()}/unregister")
    test_a_bad_cuda_region_harms_nobody(server)


@pytest.mark.gpu
def test_auto_takes_the_gpu_for_regions_within_the_pinned_cap():
    x = tensor((7, 96, 55, 55))
    with (
        running_server(shared_memory=True, memory_budget_bytes="24MiB") as server,
        registered(server, 2 * x.nbytes) as pinned,
        registered(server, 2 * x.nbytes) as beyond,
    ):
        server.wait_until_compiled()
        for region, backend in ((pinned, "cuda"), (beyond, "numba")):
            response = post(server, x, input=region.write(0, x), output=region.at(x.nbytes))
            assert response.headers["LRN-Backend"] == backend
            oracle.check(region.array(x.nbytes, x), x, 3, **STRONG)
