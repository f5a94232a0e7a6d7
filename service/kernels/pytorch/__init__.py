"""The kernels as PyTorch operators. `service.torch` is their public face."""
