"""What a request means. Start with `parameters`, and then `descriptor` for DirectML's form of them.

`layouts`, `data_types` and `arrays` check a caller's tensors. The rest parse JSON and word errors.
"""
