"""Start the HTTP service.

Every flag is also a variable: --port is LRN_PORT. LRN_API_KEY and LRN_SSL_KEYFILE_PASSWORD are
variables only, which keeps them out of process listings. Sizes may be written as 512MiB.
"""

import argparse

from pydantic import ByteSize, ValidationError

from service.core.settings import Settings
from service.tools.messages import UsageError

_SECRETS = ("api_key", "ssl_keyfile_password")
# The headings in --help. Each key is the first setting under its heading.
_GROUPS = {
    "host": "where to listen",
    "workers": "computing",
    "api_key": "who may call, and how",
    "max_connections": "limits and memory",
    "shared_memory": "shared memory",
    "header_timeout_seconds": "deadlines",
    "log_format": "logs",
    "ssl_certfile": "TLS",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    for name, field in Settings.model_fields.items():
        if name in _GROUPS:
            group = parser.add_argument_group(_GROUPS[name])
        if name in _SECRETS:
            continue
        flag = "--" + name.replace("_", "-")
        if field.annotation is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=field.description)
            continue
        default = field.default
        unstated = default in (None, "", ()) or field.default_factory is not None
        default = default.human_readable() if isinstance(default, ByteSize) else default
        description = field.description if unstated else f"{field.description} (default {default})"
        metavar = "BYTES" if "bytes" in name else name.rpartition("_")[2].upper()
        group.add_argument(flag, metavar=metavar, help=description)


def execute(arguments: argparse.Namespace) -> int:
    given = {
        name: value
        for name, value in vars(arguments).items()
        if name in Settings.model_fields and value is not None
    }
    try:
        settings = Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else ""
        source = "--" + name.replace("_", "-") if name in given else f"LRN_{name.upper()}"
        message = first["msg"].removeprefix("Value error, ")
        raise UsageError(f"{source}: {message}" if name else message) from None
    from service.server.serve import serve  # FastAPI is slow to import, and only this needs it

    serve(settings)
