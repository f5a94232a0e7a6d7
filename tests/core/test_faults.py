import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from service import Client
from service.machine import usable_cores
from tests import oracle, requests
from tests.core.faults import FAULTY
from tests.requests import assert_problem, head
from tests.samples import STRONG, photograph_activations, tensor
from tests.servers import running_server, wait_until

X = tensor((1, 8, 32, 32))


def test_abandoned_work_is_not_started_and_running_work_keeps_its_reservation(tmp_path):
    workers = min(max(usable_cores(), 2), 8)

    def started():
        return len(list(tmp_path.glob("started-*")))

    with running_server(FAULTY, backend="numpy", test_hold=tmp_path) as server:
        with ExitStack() as connections:
            for _ in range(workers + 3):
                connections.enter_context(server.connect()).sendall(head(X) + X.tobytes())
            wait_until(lambda: started() == workers)
            assert server.http.get("/health/live").status_code == 200  # the loop is free
            reserved = server.metric("lrn_budget_used_bytes")
        assert server.metric("lrn_budget_used_bytes") == reserved > 0
        (tmp_path / "go").touch()
        server.wait_until_idle()
        assert started() == workers


def test_a_bug_fails_one_request_and_is_logged(tmp_path):
    with running_server(FAULTY, backend="numpy", test_hold=tmp_path, tracebacks=True) as server:
        for name in ("fail", "go"):
            (tmp_path / name).touch()
        response = server.http.post(**requests.encode("binary", X))
        assert_problem(response, 500, response.headers["X-Request-ID"])
        assert "RuntimeError: a bug" in server.log()
        (tmp_path / "fail").unlink()
        assert server.http.post(**requests.encode("binary", X)).status_code == 200
        server.wait_until_idle()


@pytest.mark.slow
def test_a_running_kernel_does_not_delay_the_exit_past_the_shutdown_timeout(tmp_path):
    with (
        running_server(
            FAULTY, backend="numpy", test_hold=tmp_path, shutdown_timeout_seconds=1
        ) as server,
        server.connect() as connection,
    ):
        connection.sendall(head(X) + X.tobytes())
        wait_until(lambda: list(tmp_path.glob("started-*")))
        server.process.terminate()
        assert server.process.wait(20) == 0  # the kernel is held for ever


@pytest.mark.gpu
def test_gpu_out_of_memory_fails_one_request():
    with running_server(backend="cuda", gpu_memory_bytes="32MiB") as server:
        response = server.http.post(**requests.encode("binary", tensor((20, 96, 55, 55))))
        assert_problem(response, 503)
        assert (response.json()["code"], response.headers["Retry-After"]) == (
            "gpu_out_of_memory",
            "1",
        )
        for batch in (12, 1, 11, 13):  # so blocks that other streams have cached must be given up
            x = tensor((batch, 96, 55, 55))
            response = server.http.post(**requests.encode("binary", x))
            oracle.check(requests.decode("binary", response, x), x, 3, **STRONG)
        assert server.http.get("/health/ready").status_code == 200


@pytest.mark.gpu
@pytest.mark.parametrize("traffic", [False, True])
def test_a_fatal_cuda_error_fails_the_health_checks(traffic):
    # CuPy itself prints tracebacks as it frees what lived in the dead context.
    with running_server(FAULTY, backend="cuda", tracebacks=True) as server:
        server.process.send_signal(signal.SIGUSR1)
        if traffic:
            wait_until(lambda: server.http.post(**requests.encode("binary", X)).status_code != 200)
        else:
            wait_until(lambda: server.http.get("/health/live").status_code != 200)
        for path in ("/health/live", "/health/ready"):
            assert_problem(server.http.get(path), 503, "fatal CUDA error")
        assert_problem(server.http.post(**requests.encode("binary", X)), 503, "restarted")
        assert "request failed" not in server.log()


@pytest.mark.gpu
def test_real_activations_on_the_gpu_match_the_oracle_and_cudnn(server):
    x = photograph_activations(8)
    with Client(server.url) as client:
        result = client.lrn(x, local_size=5)
        assert client.last_backend == "cuda"
        with ThreadPoolExecutor(8) as pool:
            for scale, each in enumerate(
                pool.map(lambda scale: client.lrn(x * scale, 5), range(16))
            ):
                oracle.check(each[-1:], x[-1:] * scale, 5)
        server.wait_until_compiled()
        client.lrn(x[:1, :8, :4, :4], 5)
        assert client.last_backend == client.info()["small_tensors"]["backend"] == "numba"
    oracle.check(result, x, 5)
    torch = pytest.importorskip("torch")
    from benchmarks.cudnn import CudnnLrn

    source = torch.from_numpy(x).cuda()
    with closing(CudnnLrn(source, 5, 1e-4, 0.75, 1)) as layer:
        expected = layer.forward(source, torch.empty_like(source)).cpu().numpy()
    np.testing.assert_allclose(result, expected, rtol=1e-5)
