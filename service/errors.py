"""The exceptions. The server sends an error's `code`, and the SDK raises the matching class."""

from typing import ClassVar

__all__ = [
    "BackendUnavailableError",
    "ConflictError",
    "ConnectionFailedError",
    "ForbiddenError",
    "GpuOutOfMemoryError",
    "InvalidDescriptorError",
    "InvalidSettingError",
    "InvalidTensorError",
    "LimitExceededError",
    "LrnError",
    "MalformedRequestError",
    "MethodNotAllowedError",
    "NotFoundError",
    "OverloadedError",
    "UnauthorizedError",
    "UnsupportedMediaError",
    "UploadTimeoutError",
]


class LrnError(Exception):
    """Base of every error that this package raises on purpose."""

    code: ClassVar[str] = "internal_error"
    status: ClassVar[int] = 500
    request_id: str | None = None
    """The reply's X-Request-ID, which identifies the request in the server's log."""

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail


class MalformedRequestError(LrnError, ValueError):
    """The request cannot be decoded."""

    code = "malformed_request"
    status = 400


class UnauthorizedError(LrnError):
    """The API key is missing or wrong."""

    code = "unauthorized"
    status = 401


class ForbiddenError(LrnError):
    """The calling page is not allowed, or shared memory is off or not open to the caller."""

    code = "forbidden"
    status = 403


class NotFoundError(LrnError):
    """No such route, model or region."""

    code = "not_found"
    status = 404


class MethodNotAllowedError(LrnError):
    """The route takes another method."""

    code = "method_not_allowed"
    status = 405


class UploadTimeoutError(LrnError):
    """The upload missed its deadline."""

    code = "upload_timeout"
    status = 408


class ConflictError(LrnError):
    """The region's name is in use, or its key now leads to another file."""

    code = "conflict"
    status = 409


class LimitExceededError(LrnError):
    """The request is past a stated limit."""

    code = "limit_exceeded"
    status = 413


class UnsupportedMediaError(LrnError):
    """The media type or the encoding is unknown."""

    code = "unsupported_media"
    status = 415


class InvalidDescriptorError(LrnError, ValueError):
    """The descriptor or a parameter breaks a rule."""

    code = "invalid_descriptor"
    status = 422


class InvalidTensorError(LrnError, ValueError):
    """A tensor has the wrong type, shape or length."""

    code = "invalid_tensor"
    status = 422


class OverloadedError(LrnError):
    """There is no capacity now."""

    code = "overloaded"
    status = 503


class GpuOutOfMemoryError(OverloadedError):
    """The GPU has no memory for this request now."""

    code = "gpu_out_of_memory"


class BackendUnavailableError(LrnError):
    """The back end cannot run, or has failed for good."""

    code = "backend_unavailable"
    status = 503


class ConnectionFailedError(LrnError, ConnectionError):
    """The SDK got no complete reply. The server never sends this."""

    code = "connection_failed"


class InvalidSettingError(LrnError, ValueError):
    """A client cannot work with its arguments or its environment. The server never sends this."""

    code = "invalid_setting"


SERVER_ERRORS: tuple[type[LrnError], ...] = (
    MalformedRequestError,
    UnauthorizedError,
    ForbiddenError,
    NotFoundError,
    MethodNotAllowedError,
    UploadTimeoutError,
    ConflictError,
    LimitExceededError,
    UnsupportedMediaError,
    InvalidDescriptorError,
    InvalidTensorError,
    OverloadedError,
    GpuOutOfMemoryError,
    BackendUnavailableError,
    LrnError,
)


def safe_repr(value: object, limit: int = 60) -> str:
    """Quote a caller's value for a message: short, on one line, and in ASCII."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    text = ascii(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
