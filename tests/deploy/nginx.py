"""A real nginx with deploy/nginx.conf, on free ports."""

import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.servers import ROOT, free_port, wait_until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
needs_nginx = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


def answers(url):
    try:
        httpx.get(f"{url}/health/live", trust_env=False)
    except httpx.TransportError:
        return False
    return True


@contextmanager
def running_nginx(folder, first, second, port=None):
    """Put nginx in front of two replicas, and yield its URL."""
    port = port or free_port()
    config, url = (ROOT / "deploy/nginx.conf").read_text(), f"http://127.0.0.1:{port}"
    for example, actual in {8080: port, 8001: first.port, 8002: second.port}.items():
        assert config.count(f"127.0.0.1:{example}") == 1
        config = config.replace(f"127.0.0.1:{example}", f"127.0.0.1:{actual}")
    (folder / "nginx.conf").write_text(config)
    with subprocess.Popen([NGINX, "-p", folder, "-c", folder / "nginx.conf"]) as nginx:
        try:
            wait_until(lambda: nginx.poll() is not None or answers(url))
            assert nginx.poll() is None
            yield url
        finally:
            nginx.terminate()
