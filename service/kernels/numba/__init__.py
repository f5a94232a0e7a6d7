"""The Numba back end. Importing this package does not import Numba."""
