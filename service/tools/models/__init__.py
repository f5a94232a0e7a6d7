"""Finds the LRN layers of ONNX and Caffe models, and rewrites those of ONNX models.

To find layers, start with `reading`. It calls `layers(path)` in `caffe` or in `onnx`. For ONNX,
`graphs` works out the types of the values, `chains` finds LRNs that are written as several plain
operators, and `probes` confirms each chain by running it.

To rewrite them, start with `rewrite_file`. `rewrite` chooses each layer's new nodes from `forms`,
`editor` puts them in place, and `verify` compares the old model with the new one.
"""
