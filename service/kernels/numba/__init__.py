"""The Numba back end. Importing this package does not import Numba.

Start with `backend`, which picks one of two kinds of kernel for a plan: `streaming` or `tiled`.
Both are built from `sums`, `arithmetic` and the vectors of `simd`. `cache` keeps them on disk.
"""
