"""Sets up logging as text or JSON, and logs the start-up messages."""

import json
import logging
from datetime import UTC, datetime

from service.core.settings import Settings, unknown_variables
from service.version import __version__

_logger = logging.getLogger("lrn")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {}).items()
        pairs = "".join(f" {name}={value}" for name, value in fields if value is not None)
        return f"{self.formatTime(record)} {record.levelname} {record.message}{pairs}"


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if settings.log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for name in ("lrn", "uvicorn.error"):
        logging.getLogger(name).setLevel(settings.log_level.upper())


def announce(settings: Settings) -> None:
    """Log the version, whether a key is required, and each variable that seems misspelt."""
    key = "an API key is required" if settings.api_key else "no API key is required"
    _logger.info("lrn-service %s is starting; %s", __version__, key)
    for message in unknown_variables().values():
        _logger.warning("%s", message)
