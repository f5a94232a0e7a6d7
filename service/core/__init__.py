"""The parts of the server that depend neither on HTTP nor on a particular back end.

Start with `request`, which takes one request from admission to its result. `engine` owns what all
requests share: the memory budget in `admission`, and the `buffers`, `regions`, `workers` and
`compile_queue`. `settings` lists every option.
"""
