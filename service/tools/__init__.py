"""The work behind the `lrn` command. `service.cli` only reads flags and prints.

`workload` and `descriptors` read a command's tensors and parameters, through `files/`, and `run`
computes on them. `compare/` judges an output, `identify/` finds what produced one, `conformance/`
writes and judges the suite, and `models/` reads and rewrites models.
"""
