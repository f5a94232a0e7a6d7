"""The Open Inference Protocol (KServe v2), with Triton's extensions.

Start with `routes`. `bodies` serves an inference request, and `region_routes` registers shared
memory.
"""
