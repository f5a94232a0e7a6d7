"""What `lrn serve` does with connections, below the app.

Start with `uvicorn_protocol`, which parses requests under limits and deadlines. `limits` bounds all
the connections together, and `listeners` binds the sockets.
"""
