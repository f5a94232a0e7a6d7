"""The SDK for DirectML's Local Response Normalization as a service.

`presets` translates other frameworks' arguments, and `errors` has the exceptions. If the server is
installed too, `service.kernels` computes in this process and `service.api` creates the web app.
"""

from . import errors, presets
from .client import AsyncClient, Client
from .errors import LrnError
from .version import __version__

__all__ = ["AsyncClient", "Client", "LrnError", "__version__", "errors", "presets"]
