"""The CUDA back end. `variants` and `launches` work without CuPy or a GPU."""
