"""How `lrn serve` accepts connections and parses their requests, before the app sees them.

Start with `uvicorn_protocol`, which parses requests under limits and deadlines. `limits` bounds all
the connections together, and `listeners` binds the sockets.
"""
