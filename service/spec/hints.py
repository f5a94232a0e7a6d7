"""What to suggest when a caller uses a name that does not exist."""

from collections.abc import Collection
from difflib import get_close_matches

# Suggest a preset for these names from other frameworks. Their meanings differ from ours too, so a
# caller who only renamed the argument would get a wrong result.
_PRESETS_WITH = {
    "k": "pytorch, caffe, cudnn or onednn",
    "size": "onnx, pytorch or openvino",
    "n": "cudnn",
    "depthradius": "tensorflow",
    "normregion": "caffe",
    "algorithm": "onednn",
    "axes": "openvino",
}


def folded(name: str) -> str:
    """The name in lower case and without underscores."""
    return name.replace("_", "").lower()


def hint(name: str, known: Collection[str]) -> str:
    """Suggest what was meant by the unknown `name`, as the end of an error message."""
    by_folded, wanted = {folded(each): each for each in known}, folded(name)[:64]
    if wanted in _PRESETS_WITH and "localsize" in by_folded:
        return f"it is another framework's, so use the preset {_PRESETS_WITH[wanted]}"
    if near := get_close_matches(wanted, by_folded, 1, 0.6):
        return f"the nearest known one is {by_folded[near[0]]}"
    return f"the known ones are {', '.join(known)}"
