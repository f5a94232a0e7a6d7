import asyncio

import pytest

from service import AsyncClient, Client
from service.client import failures


@pytest.fixture(params=["sync", "async"])
def call(request):
    """Calls one method of a new client."""

    def sync(url, method, *arguments, settings=(), **keywords):
        with Client(url, **dict(settings)) as client:
            return getattr(client, method)(*arguments, **keywords)

    async def awaited(url, method, *arguments, settings=(), **keywords):
        async with AsyncClient(url, **dict(settings)) as client:
            return await getattr(client, method)(*arguments, **keywords)

    return sync if request.param == "sync" else lambda *a, **k: asyncio.run(awaited(*a, **k))


@pytest.fixture
def pauses(monkeypatch):
    """Records the waits between attempts, and skips them."""
    recorded, pause_before_retry = [], failures.pause_before_retry

    def skipped(*arguments):
        pause = pause_before_retry(*arguments)
        return pause and (recorded.append(pause) or 0)

    monkeypatch.setattr(failures, "pause_before_retry", skipped)
    return recorded
