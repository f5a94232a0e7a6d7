"""The CUDA back end. Only `backend` and `interop` import CuPy."""
