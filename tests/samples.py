import numpy as np
from ml_dtypes import bfloat16

DTYPES = [np.float32, np.float16, bfloat16]
# The default Alpha is so small that a wrong window would pass.
STRONG = {"alpha": 2.5, "beta": 0.75, "bias": 1.5}
REGIONS = {
    "channels": {},
    "spatial": {"cross_channel": False},
    "volume": {"cross_channel_region": "VOLUME"},
}


def tensor(shape, dtype=np.float32, seed=0, scale=3.0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return (values * np.float32(scale)).astype(dtype)


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def photograph_activations(batch):
    """Crops of a photograph through a convolution and a ReLU: batch x 96 x 55 x 55."""
    from skimage import data

    image = data.astronaut().astype(np.float32) - 120
    rng = np.random.default_rng(1)
    filters = rng.standard_normal((96, 3, 11, 11), np.float32) * np.float32(0.05)
    crops = np.stack([image[y : y + 227, x : x + 227] for y, x in rng.integers(0, 285, (batch, 2))])
    patches = np.lib.stride_tricks.sliding_window_view(crops, (11, 11), axis=(1, 2))[:, ::4, ::4]
    features = np.tensordot(patches, filters, axes=([3, 4, 5], [1, 2, 3]))
    return np.ascontiguousarray(np.maximum(features, 0).transpose(0, 3, 1, 2))
