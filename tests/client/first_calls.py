"""Prints each module that a process's first calls try to import.

Usage: python -m tests.client.first_calls URL CLOSED_URL
"""

import asyncio
import sys
from contextlib import suppress

import numpy as np

from service import AsyncClient, Client, LrnError


class Witness:
    """An import hook that finds nothing. It also sees imports that fail, and so are repeated."""

    @staticmethod
    def find_spec(name, *_):
        print(name)


async def result_of(call):
    return await call if asyncio.iscoroutine(call) else call


async def use(client_class, url, closed_url):
    x, client = np.ones((4, 2, 3, 5), np.float32), client_class(url)
    await result_of(client.info())
    await result_of(client.lrn(x[:, ::-1], 3, out=np.empty((*x.shape, 2), x.dtype)[..., 0]))
    await result_of(client.lrn_grad(x, x, 3, encoding="base64", layout="NHWC"))
    client._limits = {"max_tensor_bytes": x[0].nbytes}
    await result_of(client.lrn(x, 3, out=await result_of(client.shared_array(x.shape))))
    with suppress(LrnError):
        await result_of(client.validate({"LocalSize": np.int32(0)}))
    with suppress(LrnError):
        await result_of(client_class(closed_url, retries=0).info())
    await result_of(client.close() if client_class is Client else client.aclose())


if __name__ == "__main__":
    sys.meta_path.insert(0, Witness)
    for client_class in (Client, AsyncClient):
        asyncio.run(use(client_class, *sys.argv[1:]))
