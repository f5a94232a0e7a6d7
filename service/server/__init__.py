"""The process that `lrn serve` starts, and all that lies below the app.

Start with `serve`, which runs the app under uvicorn and decides when to stop. `supervisor` is the
parent of several workers, and `connections/` handles their sockets.
"""
