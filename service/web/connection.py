"""What the connections of `lrn serve` and the app must agree on."""

# The ASGI extension that `lrn serve` offers. Under other servers the app does without it.
CONNECTION_EXTENSION = "lrn.connection"
# A body up to this long is read before its request is admitted.
SHORT_BODY_BYTES = 64 << 10
