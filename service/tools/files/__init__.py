"""Reads and writes the user's files.

Start with `tensors`, which reads a tensor in any format. The values usually stay in the file, so
read them with `file_arrays`, in the pieces that `blocks` cuts. Every file is written through
`outputs`. `bounded` limits the time and memory that reading an untrusted file can take.
"""
