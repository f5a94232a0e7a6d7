"""Coverage-guided fuzzing, with Atheris installed: python -m tests.wire.fuzz TARGET [SECONDS]."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["service"]):
    from service.wire import base64_text, envelope, numbers
    from tests.wire import targets

if __name__ == "__main__":
    target = getattr(targets, sys.argv[1])
    for module in (base64_text, envelope, numbers):
        module.PIECE_BYTES = 24  # so that short inputs cross the boundaries between pieces
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(targets.SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        seconds = sys.argv[2] if len(sys.argv) > 2 else 30
        atheris.Setup([sys.argv[0], corpus, f"-max_total_time={seconds}", "-timeout=5"], target)
        atheris.Fuzz()
