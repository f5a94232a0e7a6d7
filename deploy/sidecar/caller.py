"""Stands for your program: it calls the server beside it through shared memory."""

import os
import signal
import sys
import time

import numpy as np

from service import Client

# A container's first process ignores SIGTERM unless it has a handler.
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

with Client(uds=os.environ["LRN_UDS"], api_key=os.environ.get("LRN_API_KEY")) as client:
    x, y = (client.shared_array((8, 96, 55, 55)) for _ in range(2))
    while True:
        np.random.default_rng().standard_normal(dtype=x.dtype, out=x)
        client.lrn(x, local_size=5, out=y)
        print(
            f"{client.last_backend}: the spread changed by a factor of {y.std() / x.std():.4f}",
            flush=True,
        )
        time.sleep(10)
