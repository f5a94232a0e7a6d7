"""The image's health check, against real servers."""

import subprocess
import sys

import pytest
import trustme

from tests.servers import ROOT, clean_environment, free_port, running_server, wait_until


def health_check(**settings):
    command = [sys.executable, "-I", ROOT / "deploy/healthcheck.py"]
    result = subprocess.run(
        command, env=clean_environment(**settings), capture_output=True, text=True, timeout=30
    )
    return result.returncode, result.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_it_needs_no_key_and_fails_while_the_server_drains():
    with running_server(backend="numpy", api_key="secret", drain_seconds=60) as server:
        assert health_check(host="0.0.0.0", port=server.port) == (0, "")
        server.process.terminate()
        wait_until(lambda: server.http.get("/health/ready").status_code == 503)
        status, said = health_check(port=server.port)
        page = server.http.get("/metrics", headers={"Authorization": "Bearer secret"}).text
        server.process.kill()
    assert (status, "lrn_ready 0.0" in page) == (1, True)
    assert said.startswith("not ready: 503")


@pytest.mark.slow
@pytest.mark.parametrize("mutual", [False, True], ids=["tls", "mutual-tls"])
def test_it_follows_the_tls_settings(tmp_path, mutual):
    authority = trustme.CA()
    settings = {"port": free_port(), "ssl_certfile": tmp_path / "server.pem"}
    certificate = authority.issue_cert("lrn.example")
    certificate.private_key_and_cert_chain_pem.write_to_path(settings["ssl_certfile"])
    if mutual:
        settings["ssl_ca_certs"] = tmp_path / "authority.pem"
        authority.cert_pem.write_to_path(settings["ssl_ca_certs"])
    with running_server(backend="numpy", **settings):
        assert health_check(**settings) == (0, "")
    status, said = health_check(**settings)
    assert status == 1
    assert said.startswith("not ready")
