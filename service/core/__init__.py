"""The server's work, apart from HTTP and from any one back end.

Start with `request`, which takes one request from admission to its result. `engine` owns what all
requests share: the memory budget in `admission`, and the `buffers`, `regions`, `workers` and
`compile_queue`. `settings` lists every option.
"""
