"""Makes the checkout's virtual environment, with nothing but Python."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / os.environ.get("VENV", ".venv")
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # in the driver's CUdevice_attribute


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
    # CUDA 13 cannot compile for older GPUs, though its driver still runs them.
    is_recent = version.value >= 13000 and oldest_gpu(driver) >= (7, 5)
    return ["cuda13" if is_recent else "cuda12"]


def oldest_gpu(driver: ctypes.CDLL) -> "tuple[int, int]":
    """The lowest compute capability among the GPUs."""
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))
    capabilities = []
    for device in range(count.value):
        driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, device)
        capabilities.append((major.value, minor.value))
    return min(capabilities, default=(0, 0))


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
        try:
            if subprocess.call(step, cwd=ROOT):
                sys.exit("The installation failed; the reason is above.")
        except KeyboardInterrupt:
            sys.exit(130)
    for stamp in stamps:
        stamp.write_text(project, encoding="utf-8")


def run_python(*arguments: str) -> None:
    """Become the environment's Python, so that signals reach it."""
    command = [str(PYTHON), *arguments]
    if os.name == "nt":
        # Ctrl-C reaches the child too, and this process must wait while the child stops.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)
