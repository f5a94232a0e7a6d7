"""The server that `lrn serve` runs the app in: its processes and its sockets.

Start with `serve`, which runs the app under uvicorn and decides when to stop. `supervisor` is the
parent of several workers, and `connections/` handles their sockets.
"""
