"""Reads and writes the user's files.

Start with `tensors`, which reads a tensor in any format. A large one stays in its file, so go
through `file_arrays` and `blocks` to reach its values. `outputs` writes every file, and `bounded`
limits what reading an untrusted one can cost.
"""
