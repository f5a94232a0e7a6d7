"""The work behind the `lrn` command. `service.cli` only reads flags and prints.

`workload` reads a command's tensors, `descriptors` reads its parameters, and `run` computes the
result. `files/` reads and writes the user's files, `compare/` judges an output, and `identify/`
finds what produced one. `conformance/` writes and judges the conformance suite, and `models/` reads
and rewrites models.
"""
