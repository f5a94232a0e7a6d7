"""Write openapi/openapi.json from the app."""

import json
from pathlib import Path

from service.api import Settings, create_app

document = create_app(Settings(backend="numpy")).openapi()
target = Path(__file__).resolve().parent.parent / "openapi" / "openapi.json"
target.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
