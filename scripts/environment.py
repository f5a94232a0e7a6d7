"""Makes the checkout's virtual environment, with nothing but Python."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def cuda_extras() -> "list[str]":
    """The extra that suits the NVIDIA driver, if there is one with a GPU."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return []
    if driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)):
        return []
    if version.value < 12000:
        print("The NVIDIA driver is older than CUDA 12, so the CPU will be used.", file=sys.stderr)
        return []
    return ["cuda13" if version.value >= 13000 else "cuda12"]


def install(*extras: str) -> None:
    """Install the project with these extras, unless that has been done for this pyproject.toml."""
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before pip can say so)
        sys.exit(f"Python 3.11 or later is needed; this is {sys.version.split()[0]}.")
    wanted = ["fast", *cuda_extras(), *extras]
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    stamps = [VENV / f"installed-{extra}" for extra in wanted]
    if all(stamp.exists() and stamp.read_text(encoding="utf-8") == project for stamp in stamps):
        return
    print(f"Installing lrn-service[{','.join(wanted)}] in {VENV}", file=sys.stderr)
    for step in (
        [sys.executable, "-m", "venv", str(VENV)],
        [str(PYTHON), "-m", "pip", "install", "--quiet", "-e", f".[{','.join(wanted)}]"],
    ):
        if subprocess.call(step, cwd=ROOT):
            sys.exit("The installation failed; the reason is above.")
    for stamp in stamps:
        stamp.write_text(project, encoding="utf-8")


def run_python(*arguments: str) -> None:
    """Become the environment's Python, so that signals reach it."""
    command = [str(PYTHON), *arguments]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)
