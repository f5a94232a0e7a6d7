"""The service's own protocol, at /lrn. Its routes are in `service.api`.

Start with `bodies`, which serves each form of a request. `openapi` describes those forms.
"""
