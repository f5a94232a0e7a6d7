"""DirectML's Local Response Normalization as a service.

This module is the SDK. `service.kernels` computes in process, `service.presets` translates other
frameworks' arguments, `service.errors` has the exceptions, and `service.api` makes the app.
"""

from . import errors, presets
from .client import AsyncClient, Client
from .errors import LrnError
from .version import __version__

__all__ = ["AsyncClient", "Client", "LrnError", "__version__", "errors", "presets"]
