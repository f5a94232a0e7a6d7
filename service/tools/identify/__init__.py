"""Finds what produced an output: a framework's convention, other parameters or a known fault.

Start with `search`, which tries the `conventions` on the `pairs` of tensors, and leaves unknown
parameters to `fitting`. For a mismatch, `explanation` also tries the usual `faults`.
"""
