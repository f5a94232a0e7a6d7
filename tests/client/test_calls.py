"""Both clients, against real servers."""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest

from service import Client, errors, presets
from service.client import messages
from tests import oracle, requests
from tests.cases import quick_and_slow
from tests.samples import REGIONS, STRONG, channels_last, photograph_activations, tensor
from tests.servers import free_port

X = tensor((3, 7, 5, 6))
encodings = pytest.mark.parametrize("encoding", ["binary", "base64"])


@encodings
def test_real_activations(server, call, encoding):
    x = photograph_activations(3)
    oracle.check(call(server.url, "lrn", x, local_size=5, encoding=encoding), x, 5)


@encodings
@pytest.mark.parametrize("region", quick_and_slow(["channels"], ["spatial", "volume"]))
def test_any_layout_and_type(server, call, encoding, region):
    options = STRONG | REGIONS[region] | {"even_window": "BEHIND"}
    broadcast = np.broadcast_to(X[:1], X.shape)
    for x in (
        channels_last(X),
        np.asfortranarray(X),
        X[:, ::-2],
        X.astype(">f4"),
        X[:1, :, :1, :1].astype("f2"),
        broadcast,
    ):
        g = tensor(x.shape, x.dtype, seed=1)
        oracle.check(call(server.url, "lrn", x, 4, encoding=encoding, **options), x, 4, **options)
        oracle.check(
            call(server.url, "lrn_grad", x, g, 4, encoding=encoding, **options), x, 4, g, **options
        )


def test_out_and_presets(server, call):
    x = np.ascontiguousarray(X.transpose(0, 2, 3, 1))
    for out in (np.empty((*x.shape, 2), x.dtype)[..., 0], x):
        assert call(server.url, "lrn", x, out=out, **presets.tensorflow(1)) is out
        oracle.check(out.transpose(0, 3, 1, 2), X, 3, alpha=3, beta=0.5)


def test_channels_last_travels_with_no_copy(server):
    x = channels_last(tensor((16, 96, 55, 55)))
    out = np.empty_like(x)
    with Client(server.url) as client:
        tracemalloc.start()
        client.lrn(x, 5, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    oracle.check(out, x, 5)


@pytest.mark.skipif(sys.platform == "win32", reason="asyncio reads 64 KiB at a time there")
def test_a_large_reply_is_read_in_large_pieces(server, call, monkeypatch):
    sizes, feed = [], messages.Part.feed
    monkeypatch.setattr(
        messages.Part, "feed", lambda part, piece: (sizes.append(len(piece)), feed(part, piece))
    )
    call(server.url, "lrn", tensor((16, 96, 55, 55)), 5)
    assert max(sizes) > 1 << 16


@encodings
def test_a_batch_beyond_the_limit_is_split(small_server, call, encoding):
    x, reports = channels_last(tensor((41, 16, 64, 64))), []
    refusals = small_server.metric("lrn_refusals_total")
    result = call(
        small_server.url,
        "lrn_grad",
        x,
        x,
        3,
        encoding=encoding,
        progress=lambda *each: reports.append(each),
        **STRONG,
    )
    oracle.check(result, x, 3, x, **STRONG)
    assert len(reports) > 10
    assert reports == sorted(reports)
    assert reports[-1] == (41, 41)
    assert small_server.metric("lrn_refusals_total") == refusals


def test_a_refused_batch_is_halved_where_the_limits_are_not_known(small_server, call, monkeypatch):
    monkeypatch.setattr("service.client.batch.Batch.may_need_splitting", False)
    x = tensor((11, 16, 64, 64))
    oracle.check(call(small_server.url, "lrn", x, 3, **STRONG), x, 3, **STRONG)


def test_errors_are_typed(small_server, call):
    url, named = small_server.url, {"X-Request-ID": "mine"}
    with pytest.raises(errors.LimitExceededError, match="LRN_MAX_TENSOR_BYTES"):
        call(url, "lrn", tensor((3, 96, 55, 55)), 5)
    with pytest.raises(errors.InvalidDescriptorError, match="LocalSize") as raised:
        call(url, "validate", requests.descriptor(X, LocalSize=0), settings={"headers": named})
    assert pickle.loads(pickle.dumps(raised.value)).request_id == "mine"
    with pytest.raises(errors.NotFoundError):
        call(url + "/prefix", "info")
    with pytest.raises(errors.ConnectionFailedError, match="no reply"):
        call(f"http://127.0.0.1:{free_port()}", "info", settings={"retries": 1})
    with pytest.raises(ValueError, match="http://"):
        call("localhost:8000", "info")
    with pytest.raises(errors.InvalidSettingError, match="base_url"):
        call(url, "info", settings={"base_url": url})
    assert call(url, "validate", requests.descriptor(X))["input_bytes"] == X.nbytes
