"""KServe's own REST client, unmodified."""

import asyncio

import httpx
import pytest

from tests import oracle
from tests.requests import SCALARS
from tests.samples import STRONG, tensor

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def with_client(action):
    from kserve import InferenceRESTClient, RESTConfig

    async def run():
        client = InferenceRESTClient(RESTConfig(protocol="v2"))
        try:
            return await action(client)
        finally:
            await client.close()

    return asyncio.run(run())


def infer(server, x, binary, parameters):
    from kserve import InferInput, InferRequest

    given = InferInput("input", list(x.shape), "FP16" if x.itemsize == 2 else "FP32")
    given.set_data_from_numpy(x, binary_data=binary)
    request = InferRequest("lrn", [given], request_id="7", parameters=parameters)
    return with_client(lambda client: client.infer(server.url, request, model_name="lrn"))


def test_health(server):
    assert with_client(lambda client: client.is_server_live(server.url))
    assert with_client(lambda client: client.is_server_ready(server.url))
    assert with_client(lambda client: client.is_model_ready(server.url, "lrn_grad"))


@pytest.mark.parametrize(
    ("dtype", "binary_in", "more"),
    [
        ("f4", False, {}),
        ("f4", True, {}),
        ("f4", True, {"binary_data_output": True}),
        ("f2", True, {}),
    ],
)
def test_inference(server, dtype, binary_in, more):
    x = tensor((2, 5, 3, 3), dtype)
    response = infer(server, x, binary_in, SCALARS | more)
    assert response.id == "7"
    oracle.check(response.outputs[0].as_numpy(), x, 3, **STRONG)


def test_an_error_that_it_can_show(server):
    with pytest.raises(httpx.HTTPStatusError, match="LocalSize: required"):
        infer(server, tensor((1, 2, 1, 1)), False, {})
