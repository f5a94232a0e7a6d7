"""A request's life, from admission to release. Nothing here knows HTTP."""
