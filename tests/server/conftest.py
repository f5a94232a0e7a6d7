import sys

import pytest

from tests.servers import running_server


@pytest.fixture(scope="session")
def numpy_server():
    """For tests of HTTP itself. It never waits for a kernel to compile."""
    with running_server(backend="numpy", shared_memory=sys.platform == "linux") as running:
        yield running
