"""The body forms: bytes to arrays and back. No I/O happens here."""

JSON = "application/json"
BINARY = "application/octet-stream"
NPY = "application/x-npy"
PROBLEM = "application/problem+json"

# Long tensors are converted in pieces this long, so that no step needs much memory or GIL time.
PIECE_BYTES = 3 << 16
