"""The HTTP side of the app. `service.api` puts its parts together.

Start with `middleware`, which surrounds every route. `transfer`, `body_reader` and `responses` move
a request's bytes, and `problems` turns errors into replies. `lrn/` and `v2/` are the two protocols,
and `ops` has the routes for health and metrics. `origins` and `peers` decide who may call.
"""
