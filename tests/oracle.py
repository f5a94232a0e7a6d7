"""The operator in float64, written from its definition. It shares no code with the product."""

import ml_dtypes
import numpy as np

_SMALLEST_NORMAL = 2.0**-126


def _region_sum(values, axes, low, high):
    """At i, the sum of values[i + low] to values[i + high] along each of the axes."""
    for axis in axes:
        source = np.moveaxis(values, axis, 0)
        total = np.zeros_like(source)
        length = len(source)
        for offset in range(max(low, 1 - length), min(high, length - 1) + 1):
            start, stop = max(0, -offset), min(length, length - offset)
            total[start:stop] += source[start + offset : stop + offset]
        values = np.moveaxis(total, 0, axis)
    return values


def _evaluate(
    x,
    g,
    local_size,
    alpha=1e-4,
    beta=0.75,
    bias=1.0,
    cross_channel=True,
    even_window="AHEAD",
    cross_channel_region="CHANNELS",
):
    """The result, and the magnitude that its error is measured against."""
    alpha, beta, bias = (float(np.float32(value)) for value in (alpha, beta, bias))
    axes = {"CHANNELS": [1], "VOLUME": [1, 2, 3]}[cross_channel_region] if cross_channel else [2, 3]
    low = -((local_size - 1) // 2) if even_window == "AHEAD" else -(local_size // 2)
    high = low + local_size - 1
    with np.errstate(all="ignore"):
        x = np.asarray(x, np.float64)
        d = bias + alpha / local_size * _region_sum(x * x, axes, low, high)
        # Float64 holds every D, but not every power of it. A stand-in for a finite value that is
        # too large still overflows float32, and still gives 0 when multiplied by 0.
        finite = (d > 0) & (d < np.inf)
        power = d**-beta
        power = np.where(finite, np.minimum(power, 2.0**1000), power)
        if g is None:
            return x * power, np.abs(x * power)
        g = np.asarray(g, np.float64)
        lead, terms = g * power, g * x / d * power
        terms = np.where(finite & np.isfinite(g), np.clip(terms, -(2.0**900), 2.0**900), terms)
        factor = 2 * alpha * beta / local_size * x
        result = lead - factor * _region_sum(terms, axes, -high, -low)
        return result, np.abs(lead) + np.abs(factor) * _region_sum(np.abs(terms), axes, -high, -low)


def lrn(x, local_size, **options):
    return _evaluate(x, None, local_size, **options)[0]


def lrn_grad(x, g, local_size, **options):
    return _evaluate(x, g, local_size, **options)[0]


def assert_close(actual, expected, magnitude=None):
    """The promised accuracy: 1e-5 for float32, 1 ulp in 16 bits. NaN only matches NaN."""
    assert actual.shape == expected.shape
    magnitude = np.abs(expected) if magnitude is None else magnitude
    with np.errstate(all="ignore"):
        rounded = expected.astype(actual.dtype)
        if actual.itemsize == 2:
            info = ml_dtypes.finfo(actual.dtype)
            allowed = 2.0 ** (np.maximum(np.floor(np.log2(magnitude)), info.minexp) - info.nmant)
        else:
            allowed = 1e-5 * magnitude
        # Nothing is promised of a result below float32's normal numbers, but that it is as small.
        subnormal = (magnitude > 0) & (np.abs(expected) < _SMALLEST_NORMAL)
        allowed = np.where(subnormal, np.maximum(allowed, _SMALLEST_NORMAL), allowed)
        good = np.where(
            np.isfinite(rounded),
            np.abs(actual.astype(np.float64) - expected) <= allowed,
            (actual == rounded) | (np.isnan(actual) & np.isnan(rounded)),
        )
    if not good.all():
        at = tuple(map(int, np.argwhere(~good)[0]))
        raise AssertionError(
            f"{(~good).sum()} of {good.size} wrong; at {at}: {actual[at]!r} for {expected[at]!r}"
        )


def check(actual, x, local_size, g=None, **options):
    assert actual.dtype == x.dtype.newbyteorder("=")
    assert_close(actual, *_evaluate(x, g, local_size, **options))


def check_in_range(actual, x, local_size, g=None, **options):
    """Check the elements whose true result fits its type. Returns how many are normal numbers."""
    expected, magnitude = _evaluate(x, g, local_size, **options)
    info = ml_dtypes.finfo(actual.dtype)
    fits = np.abs(expected) + 1e-5 * magnitude < float(info.max)
    assert_close(
        *(np.where(fits, each, each.dtype.type(0)) for each in (actual, expected, magnitude))
    )
    return int((fits & (np.abs(expected) >= float(info.smallest_normal))).sum())
