"""Builds `lrn_client` from the files of `service`, whose imports are relative for this reason."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FILES = (
    "__init__.py",
    "client/*.py",
    "errors.py",
    "presets.py",
    "py.typed",
    "shared_files.py",
    "signals.py",
    "spec/__init__.py",
    "spec/arrays.py",
    "spec/data_types.py",
    "spec/hints.py",
    "spec/layouts.py",
    "spec/parameters.py",
    "version.py",
    "wire/__init__.py",
    "wire/base64_text.py",
)


class SharedSources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if Path(self.root, "PKG-INFO").exists():  # an sdist, which has the files already
            return
        service = Path(self.root).parent / "service"
        for pattern in FILES:
            for path in service.glob(pattern):
                target = Path("lrn_client", path.relative_to(service))
                build_data["force_include"][str(path)] = target.as_posix()
