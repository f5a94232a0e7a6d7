"""Defines and validates the operator's parameters and tensors.

Start with `parameters`. `descriptor` and `tensor_descriptor` are DirectML's form of a request.
`layouts`, `data_types` and `arrays` check a caller's tensors. The other modules parse JSON and
write the error messages.
"""
