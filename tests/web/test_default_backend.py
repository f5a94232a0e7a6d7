"""The forms on the back end that `auto` picks. The other tests of the forms use NumPy."""

import pytest

from tests import oracle, requests
from tests.samples import STRONG, tensor


@pytest.mark.parametrize("form", ["base64", "flat", "binary", "npy"])
@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 41, 55, 55)])
def test_every_form(server, form, shape):
    x, g = tensor(shape), tensor(shape, seed=1)
    response = server.http.post(**requests.encode(form, x))
    oracle.check(requests.decode(form, response, x), x, 3, **STRONG)
    info = server.http.get("/info").json()
    assert response.headers["LRN-Backend"] == info["backend"] or info["small_tensors"]
    response = server.http.post(**requests.encode(form, x, g))
    oracle.check(requests.decode(form, response, x), x, 3, g, **STRONG)
