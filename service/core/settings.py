"""The server's settings. Each has an LRN_* variable, and all but the secrets have a flag too."""

import os
import re
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    SecretStr,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from service.errors import safe_repr
from service.kernels.registry import BackendName
from service.kernels.threads import MAX_THREADS
from service.machine import usable_memory

_GIB = 1 << 30
# For a Service called lrn or lrn-gpu, Kubernetes sets variables such as these in every pod.
_SERVICE_LINK = re.compile(
    r".*_(SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP))"
)

Bytes = Annotated[ByteSize, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_any_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _comma_separated(value: Any) -> Any:
    items = value.split(",") if isinstance(value, str) else value
    return [text for item in items if (text := str(item).strip().lower())]


def _origin(text: str) -> str:
    """Write an origin as browsers send it, with no final slash and no default port."""
    if text != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+/?", text):
        raise ValueError("expected *, or origins such as https://app.example:8443, with no path")
    default_port = ":443" if text.startswith("https:") else ":80"
    return text.removesuffix("/").removesuffix(default_port)


def _file_path(path: Path) -> Path:
    if not path.name:  # pathlib reads an empty string as the current folder
        raise ValueError("expected the path of a file")
    return path


def _root_path(text: str) -> str:
    if not re.fullmatch(r"(/[\w.~%-]+)*/?", text, re.ASCII):
        raise ValueError("expected a path such as /lrn")
    return text.removesuffix("/")


def _usable_key(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()  # secret files usually end in a line break
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("expected printable ASCII; to serve without a key, leave it unset")
    return SecretStr(text)


Origin = Annotated[str, AfterValidator(_origin)]
_listed = BeforeValidator(_comma_separated)


def _default_budget() -> Any:
    """Half of what the container may use, which leaves room for Python and the compilers."""
    return min((usable_memory() or 4 * _GIB) // 2, 8 * _GIB)


class Settings(BaseSettings):
    # The text under each setting is its help in `lrn serve --help`.
    model_config = SettingsConfigDict(
        env_prefix="LRN_", frozen=True, hide_input_in_errors=True, use_attribute_docstrings=True
    )

    host: str = Field(default="127.0.0.1", min_length=1)
    """address to listen on"""
    port: int = Field(default=8000, ge=0, le=65535)
    """port to listen on"""
    uds: Annotated[Path, AfterValidator(_file_path)] | None = None
    """Unix socket to listen on instead"""
    workers: int = Field(default=1, ge=1, le=256)
    """processes, which share out the memory budgets"""
    threads: int | None = Field(default=None, ge=1, le=MAX_THREADS)
    """CPU threads for a call, shared among workers; by default OMP_NUM_THREADS or usable cores"""
    backend: Annotated[BackendName, _any_case] = "auto"
    """auto, cuda, numba or numpy"""
    api_key: Annotated[SecretStr, AfterValidator(_usable_key)] | None = None
    """key that every route but health asks for"""
    public: Annotated[tuple[Literal["docs", "metrics"], ...], NoDecode, _listed] = ()
    """what stays open beside a key: docs, metrics or docs,metrics"""
    root_path: Annotated[str, AfterValidator(_root_path)] = ""
    """prefix that a proxy strips, such as /lrn"""
    cors_origins: Annotated[tuple[Origin, ...], NoDecode, _listed] = ()
    """origins whose pages may call, with commas between them"""
    max_connections: int = Field(default=4096, ge=1)
    """open connections of a worker"""

    memory_budget_bytes: Bytes = Field(default_factory=_default_budget, ge=1 << 20)
    """memory for all requests; by default half of what is usable, up to 8GiB"""
    gpu_memory_bytes: Bytes | None = None
    """device memory to use; by default four fifths of what is free at the start"""
    max_body_bytes: Bytes = ByteSize(2 * _GIB)
    """longest body, once decompressed"""
    max_tensor_bytes: Bytes = ByteSize(_GIB)
    """largest tensor, after broadcast or padding"""
    queue_size: int = Field(default=64, ge=0)
    """requests of each size class that may wait for memory"""
    queue_timeout_seconds: Seconds = 5
    """longest wait for memory"""
    spool_bytes: Bytes = ByteSize(4 * _GIB)
    """disk space for JSON bodies that wait for memory"""
    shared_memory: bool = False
    """let local callers pass tensors in shared memory"""
    shared_memory_bytes: Bytes = ByteSize(8 * _GIB)
    """total size of the registered regions"""

    header_timeout_seconds: Seconds = 10
    """time to send a request's headers"""
    upload_timeout_seconds: Seconds = 15
    """longest stall of an upload"""
    download_timeout_seconds: Seconds = 15
    """longest stall of a download"""
    min_bytes_per_second: Bytes = ByteSize(128 << 10)
    """slowest average transfer, once its timeout has passed"""
    drain_seconds: int = Field(default=0, ge=0)
    """time to keep serving, not ready, after SIGTERM"""
    shutdown_timeout_seconds: int = Field(default=25, gt=0)
    """time after that to finish requests"""

    log_format: Annotated[Literal["text", "json"], _any_case] = "text"
    """text or json"""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _any_case] = "info"
    """debug, info, warning or error"""
    access_log: bool = False
    """log a line for each request"""

    ssl_certfile: FilePath | None = None
    """certificate chain; turns TLS on"""
    ssl_keyfile: FilePath | None = None
    """private key, if not in the certificate file"""
    ssl_keyfile_password: SecretStr | None = None
    """password of the private key"""
    ssl_ca_certs: FilePath | None = None
    """authorities that clients' certificates must come from"""

    @model_validator(mode="after")
    def _no_misspelt_secret(self) -> Self:
        """Refuse a misspelt key or TLS variable, which would leave the server unprotected."""
        for name, message in unknown_variables().items():
            if "KEY" in name or "SSL" in name:
                raise ValueError(message)
        return self

    @model_validator(mode="after")
    def _usable_together(self) -> Self:
        if (self.ssl_keyfile or self.ssl_ca_certs) and not self.ssl_certfile:
            raise ValueError("the TLS options need ssl_certfile too")
        if self.shared_memory and self.workers > 1:
            raise ValueError(
                "shared memory needs a single worker: a region is registered in one process, "
                "and a connection may reach any of them"
            )
        if self.shared_memory and sys.platform != "linux":
            raise ValueError("shared memory needs Linux")
        if self.uds and sys.platform == "win32":
            raise ValueError("Unix sockets are not available on Windows")
        if self.memory_budget_bytes < self.workers << 20:
            raise ValueError("the memory budget must give each worker at least 1MiB")
        return self


def unknown_variables() -> dict[str, str]:
    """Return a message for each unknown LRN_* variable, by its name in upper case."""
    known = [name.upper() for name in Settings.model_fields]
    messages = {}
    for given, value in os.environ.items():
        name = given.upper().removeprefix("LRN_")
        ours = given.upper().startswith("LRN_") and not _SERVICE_LINK.match(f"{given}={value}")
        if ours and name not in known:
            (nearest,) = get_close_matches(name, known, n=1, cutoff=0)
            messages[name] = f"{safe_repr(given)} is not a setting; the nearest is LRN_{nearest}"
    return messages
