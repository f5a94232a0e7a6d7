"""Finds what produced an output: a framework's convention, other parameters or a known fault.

Start with `search`. It tries each of the `conventions` on the input and output that `pairs` reads,
and `fitting` estimates the unknown parameters. When `lrn compare` finds a mismatch, `explanation`
tries the conventions and also the usual `faults`.
"""
