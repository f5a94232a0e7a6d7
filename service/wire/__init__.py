"""Converts each form of a body from bytes to arrays and back. No I/O happens here.

Start with `envelope`, which splits a JSON body so that `base64_text` and `numbers` can convert its
tensors in pieces. `binary` and `npy` are the two forms that carry raw bytes. `scalars` reads the
parameters of requests that have no descriptor.
"""

JSON = "application/json"
BINARY = "application/octet-stream"
NPY = "application/x-npy"
PROBLEM = "application/problem+json"

# Long tensors are converted in pieces this long, so that no step needs much memory or GIL time.
PIECE_BYTES = 3 << 16
