"""Mistakes that people make in an LRN kernel, each as a C statement for a place in kernel.c.

A name that starts with "gradient", "float32" or "float16" and a colon applies only to those cases.
`python -m tests.tools.conformance.planted_faults [NAME...]` prints the diagnosis of each.
"""

import ctypes
import io
import json
import re
import subprocess
import sys
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from service.cli import main

KERNEL = Path(__file__).with_name("kernel.c")
PACKED = "(long[]){C * H * W, H * W, W, 1}"
NHWC = "(long[]){C * H * W, 1, W * C, C}"


def unwritten(condition):
    return "STORE", f"if ({condition}) continue;"


def fast_path(condition):
    """Special code that runs only under this condition, and loses a window's last element."""
    return "BOUNDS", f"if (({condition}) && high > centre) high--;"


def tiles(length, halo, condition="1"):
    first = f"centre / {length} * {length}"
    limits = (
        f"low = fmax(low, {first} - ({halo})), high = fmin(high, {first} + {length - 1} + {halo})"
    )
    return "BOUNDS", f"if ({condition}) {limits};"


def taken_as(order, *tensors, condition="1"):
    copies = "".join(f"memcpy(strides[{each}], {order}, sizeof sizes);" for each in tensors)
    return "SETUP", f"if ({condition}) {{ {copies} }}"


LIMITS = {
    "one image": unwritten("n >= 1"),
    "four images": unwritten("n >= 4"),
    "65,535 images": unwritten("n >= 65535"),
    "65,535 planes": unwritten("!across && n * C + c >= 65535"),
    "1,024 channels": unwritten("across && c >= 1024"),
    "4,096 channels within a channel": unwritten("!across && c >= 4096"),
    "1,024 rows": unwritten("across && h >= 1024"),
    "65,535 rows": unwritten("h >= 65535"),
    "1,024 columns within a channel": unwritten("!across && w >= 1024"),
    "65,535 columns": unwritten("w >= 65535"),
    "65,536 pixels": unwritten("across && pixel >= 65536"),
    "512 blocks of 256 threads": unwritten("flat >= 512 * 256"),
    "65,535 channels": unwritten("across && c >= 65535"),
    "textures of 16,384 columns": unwritten("!across && w >= 16384"),
    "textures of 16,384 rows": unwritten("across && h >= 16384"),
    "a tail of seven pixels": unwritten("across && H * W % 8 == 7 && pixel == H * W - 1"),
    "a 16-bit offset": ("OFFSET", "index = (unsigned short)index;"),
    "no tail of elements": unwritten("flat >= total / 4 * 4"),
    "no tail of pixels": unwritten("across && H * W > 8 && pixel >= H * W / 8 * 8"),
    "no tail of channels": unwritten("C > 32 && c >= C / 32 * 32"),
    "no tail of rows": unwritten("!across && H > 16 && h >= H / 16 * 16"),
    "no tail of images": unwritten("N > 8 && n >= N / 8 * 8"),
    "an empty tail replaces the last tile": unwritten("W % 64 == 0 && w >= W - 64"),
}
FAST_PATHS = {
    "pixels in fours": fast_path("across && H * W % 4 == 0"),
    "pixels in blocks of 256": fast_path("across && H * W % 256 == 0"),
    "columns in sixteens": fast_path("!across && W % 16 == 0"),
    "whole square tiles": fast_path("!across && H % 32 == 0 && W % 32 == 0"),
    "channels in warps": fast_path("across && C % 64 == 0"),
    "channels last, in eights": fast_path("across && strides[X][1] == 1 && W > 1 && C % 8 == 0"),
    "eight lanes behind a test for four": unwritten("H * W % 4 == 0 && pixel >= H * W / 8 * 8"),
    "16 lanes behind a test for eight": unwritten("!across && W % 8 == 0 && w >= W / 16 * 16"),
    "a single pixel": fast_path("across && H * W == 1"),
    "a single pixel is copied": ("POWER", "if (!across && H * W == 1) power = 1;"),
    "size 1 is copied": ("POWER", "if (!across && size == 1) power = 1;"),
    "size 7 unrolled": fast_path("across && size == 7"),
    "size 9 unrolled": fast_path("!across && size == 9"),
    "the general loop for long windows": fast_path("!across && size > 16"),
    "Beta 0.5 without the root": ("POWER", "if (!across && beta == 0.5) power = 1 / d;"),
    "Beta 1 with a root": ("POWER", "if (beta == 1) power = 1 / sqrt(d);"),
    "Beta 0.25 with one root": ("POWER", "if (beta == 0.25) power = 1 / sqrt(d);"),
    "Beta 1.5 without the root": ("POWER", "if (beta == 1.5) power = 1 / d;"),
    "Alpha 0 is copied": ("POWER", "if (alpha == 0) power = 1;"),
    "size 3 in sixteens": fast_path("across && size == 3 && W % 16 == 0"),
    "size 5 in tiles": fast_path("!across && size == 5 && W % 32 == 0"),
    "Beta 2 taken as 1": ("POWER", "if (beta == 2) power = 1 / d;"),
    "Beta 0 writes nothing": unwritten("beta == 0"),
    "Bias 1 left out": ("POWER", "if (!across && bias == 1) power = pow(d - 1, -beta);"),
    "a window of zeros gives NaN": ("POWER", "if (sum == 0) power = NAN;"),
}
WINDOWS = {
    "even window behind": ("REACH", "behind = size - 1 - behind, ahead = size - 1 - ahead;"),
    "even window one longer": ("REACH", "behind = ahead = size / 2;"),
    "even window one shorter": ("REACH", "behind = ahead = (size - 1) / 2;"),
    "size as a radius": ("REACH", "behind = ahead = size;"),
    "window starts at the element": ("REACH", "ahead = size - 1, behind = 0;"),
    "< for <= on the offset": ("REACH", "ahead--;"),
    "< for <= on the clamped end": ("BOUNDS", "high--;"),
    "< for <= on the columns": ("BOUNDS", "high -= axis == 3;"),
    "start one late": ("REACH", "behind--;"),
    "clamped start one late": ("BOUNDS", "low++;"),
    "first element left out": ("BOUNDS", "low += low == 0;"),
    "last element left out": ("BOUNDS", "high -= high == length - 1;"),
    "unsigned start wraps": ("BOUNDS", "if (centre < behind) low = high + 1;"),
    "window slides inward at the edge": ("BOUNDS", "high = fmin(low + size, length) - 1;"),
    "window runs into the next row": ("BOUNDS", "if (axis == 3) high = centre + ahead;"),
    "window runs into the next image": ("BOUNDS", "if (axis == 1) high = centre + ahead;"),
    "rows clamped by the width": ("BOUNDS", "if (axis == 2) high = fmin(high, W - 1);"),
    "rows only": ("REACH", "summed &= axis != 3;"),
    "last axis as the channels": ("REACH", "if (across) summed = axis == 3;"),
    "own square left out": ("TERM", "if (packed(i) == packed(at)) continue;"),
    "corners left out": ("TERM", "if (i[2] != at[2] && i[3] != at[3]) continue;"),
    "tiles of 32 without a halo": tiles(32, 0),
    "tiles of 1,024 channels without a halo": tiles(1024, 0, "across"),
    "tiles of 256 rows without a halo": tiles(256, 0, "axis == 2"),
    "a halo fixed at 2": tiles(64, 2, "!across"),
    "a halo that an even window outgrows": tiles(128, "(size - 1) / 2"),
    "gradient: window not mirrored": ("REACH", "behind = (size - 1) / 2, ahead = size / 2;"),
    "gradient: second window one short": ("BOUNDS", "high -= mirrored;"),
    "gradient: second window without a halo": tiles(64, 0, "mirrored"),
}
STRIDES = {
    "strides ignored": taken_as(PACKED, "X", "G", "Y"),
    "input strides ignored": taken_as(PACKED, "X", "G"),
    "output strides ignored": taken_as(PACKED, "Y"),
    "always channels last": taken_as(NHWC, "X", "G", "Y"),
    "packed if the planes are": taken_as(PACKED, "X", "G", "Y", condition="strides[X][1] == H * W"),
    "column stride taken as 1": ("SETUP", "strides[Y][3] = 1;"),
    "a stride of 0 taken as packed": ("SETUP", "if (!strides[X][0]) strides[X][0] = C * H * W;"),
    "gradient: the input's strides for both": taken_as("strides[X]", "G"),
}
PARAMETERS = {
    "Alpha fixed": ("SETUP", "alpha = 1e-4f;"),
    "Beta fixed": ("SETUP", "beta = 0.75;"),
    "Bias fixed": ("SETUP", "bias = 1;"),
    "LocalSize fixed": ("SETUP", "size = 5;"),
    "CrossChannel ignored": ("SETUP", "across = 1;"),
    "Alpha doubled": ("SETUP", "alpha *= 2;"),
    "Beta negated": ("SETUP", "beta = -beta;"),
    "Bias cut to a whole number": ("SETUP", "bias = (int)bias;"),
    "Bias 0 taken as unset": ("SETUP", "if (!bias) bias = 1;"),
    "Beta capped": ("SETUP", "beta = fmin(beta, 4);"),
    "Alpha without its sign": ("SETUP", "alpha = fabs(alpha);"),
    "LocalSize capped": ("SETUP", "size = fmin(size, 16);"),
    "LocalSize in a byte": ("SETUP", "size = (unsigned char)size;"),
    "float32: Beta near 0.75 taken as it": ("SETUP", "if (fabs(beta - 0.75) < 0.01) beta = 0.75;"),
    "float32: Bias rounded to float16": ("SETUP", "bias = (_Float16)bias;"),
    "float32: Alpha rounded to float16": ("SETUP", "alpha = (_Float16)alpha;"),
    "Alpha and Beta swapped": ("SETUP", "alpha = given_beta, beta = given_alpha;"),
    "Alpha undivided": ("SCALE", "scale = alpha;"),
    "Alpha divided by the area": ("SCALE", "if (!across) scale /= size;"),
    "Alpha divided by the count": ("SCALE", "scale = alpha / count;"),
    "divisor capped by the channels": ("SCALE", "if (across) scale = alpha / fmin(size, C);"),
    "Bias outside the power": ("POWER", "power = 1 / (bias + pow(scale * sum, beta));"),
}
ARITHMETIC = {
    "float16: squares in float16": ("SQUARE", "square = (_Float16)square;"),
    "float32: squares in float32": ("SQUARE", "square = (float)square;"),
    "squares flushed to zero": ("SQUARE", "if (square < (half ? 0x1p-14 : 0x1p-126)) square = 0;"),
    "float16: sums in float16": ("TERM", "sum = (_Float16)(sum + term), term = 0;"),
    "float32: inputs read as float16": ("LOAD", "if (fabs(value) < 1e4) value = (_Float16)value;"),
    "a running sum": (
        "SUM",  # what a large value took from the digits stays lost after it has left the window
        "if (across && lows[1]) { i[1] = lows[1] - 1, i[2] = at[2], i[3] = at[3];"
        "float left = values[packed(i)]; if (isfinite(left)) sum = (float)(sum + left) - left; }",
    ),
    "float32: a power good to 12 bits": ("POWER", "power *= 1 + 0x1p-12 * sin(1e3 * d);"),
    "float32: a series near 1": ("POWER", "if (fabs(d - 1) < 0.02) power = 1 - beta * (d - 1);"),
    "a table of powers that ends": ("POWER", "if (d > 1e4 && d < 1e6) power = pow(1e4, -beta);"),
    "an epsilon in the denominator": ("POWER", "if (!across) power = pow(d + 1e-6, -beta);"),
    "NaN becomes zero": ("STORE", "if (!across && isnan(result)) result = 0;"),
    "negative inputs clipped": ("LOAD", "if (value < 0) value = 0;"),
    "adds to the output": ("STORE", "result += load(output, index);"),
    "gradient: no second term": ("GRADIENT", "neighbours = 0;"),
    "gradient: no factor of 2": ("GRADIENT", "neighbours /= 2;"),
    "gradient: wrong sign": ("GRADIENT", "neighbours = -neighbours;"),
    "gradient: own term only": ("GRADIENT", "neighbours = 2 * beta * x * terms[flat];"),
    "gradient: factor fixed at 1.5": ("GRADIENT", "if (beta) neighbours *= 0.75 / beta;"),
    "gradient: divides by the input": ("GRADIENT", "direct *= x / x;"),
    "gradient: skips where none arrives": ("GRADIENT", "if (g == 0) neighbours = 0;"),
    "gradient: exponent not lowered": ("GRADIENT_TERM", "term *= d;"),
    "gradient: Alpha undivided in the second term": ("GRADIENT_TERM", "term *= size;"),
    "gradient: float32: terms kept in float16": ("GRADIENT_TERM", "term = (_Float16)term;"),
}
FAULTS = LIMITS | FAST_PATHS | WINDOWS | STRIDES | PARAMETERS | ARITHMETIC


class Kernel:
    """kernel.c with every fault compiled in. Up to two are switched on at a time."""

    def __init__(self, folder):
        places = {place: [] for place in re.findall(r"PLANT\(([A-Z_]+)\)", KERNEL.read_text())}
        for number, (place, statement) in enumerate(FAULTS.values(), 1):
            places[place].append(f"case {number}: {{ {statement} }} break;")
        lines = ["int planted[2];", "#define PLANT(place) AT_##place(0) AT_##place(1)"]
        for place, branches in places.items():
            lines.append(f"#define AT_{place}(k) switch (planted[k]) {{ {' '.join(branches)} }}")
        source, library = folder / "faulty.c", folder / "faulty.so"
        source.write_text("\n".join([*lines, f'#include "{KERNEL}"']))
        subprocess.run(["gcc", "-O1", "-shared", "-fPIC", "-o", library, source, "-lm"], check=True)
        self.library = ctypes.CDLL(str(library))

    def run(self, case, row, *faults):
        """Return the output buffer for a case's folder and its line of cases.tsv."""
        planted = [list(FAULTS).index(each) + 1 for each in faults]
        (ctypes.c_int * 2).in_dll(self.library, "planted")[:] = [*planted, 0, 0][:2]
        _, direction, data_type, *numbers, across, size, alpha, beta, bias, length = row
        dtype, numbers = np.dtype(data_type.lower()), [int(each) for each in numbers]
        # The spare room keeps a kernel with wrong strides inside the buffers.
        buffers = np.full((3, 4 * int(length) // dtype.itemsize), np.nan, dtype)
        for buffer, path in zip(buffers, sorted(case.glob("input*.bin")), strict=False):
            values = np.fromfile(path, dtype)
            buffer[: len(values)] = values
        self.library.lrn(
            direction == "gradient",
            data_type == "FLOAT16",
            (ctypes.c_long * 4)(*numbers[:4]),
            (ctypes.c_long * 12)(*numbers[4:]),
            int(across),
            ctypes.c_long(int(size)),
            *(ctypes.c_float(float(each)) for each in (alpha, beta, bias)),
            *(ctypes.c_void_p(each.ctypes.data) for each in buffers),
        )
        return buffers[2, : int(length) // dtype.itemsize]

    def answer(self, suite, *faults):
        """Write an output.bin for each of the suite's cases."""
        for row in rows(suite):
            self.run(suite / row[0], row, *faults).tofile(suite / row[0] / "output.bin")


def rows(suite):
    return [line.split("\t") for line in (suite / "cases.tsv").read_text().splitlines()[1:]]


def kinds(fault):
    """The starts of the names of the cases that the fault applies to."""
    *limits, _ = fault.split(": ")
    return [
        f"{direction}-{data_type}"
        for direction, data_type in product(("forward", "gradient"), ("float32", "float16"))
        if set(limits) <= {direction, data_type}
    ]


def print_diagnoses(faults):
    """Print what `lrn compare` says of each fault, on the first kind of case that it applies to."""
    with TemporaryDirectory() as name:
        folder, named = Path(name), 0
        kernel = Kernel(folder)
        for fault in faults:
            suite = folder / kinds(fault)[0]
            if not suite.exists():
                main(["vectors", str(suite), "--only", suite.name])
            kernel.answer(suite, fault)
            with redirect_stdout(io.StringIO()) as printed:
                main(["compare", str(suite), "--json"])
            diagnosis = json.loads(printed.getvalue()).get("diagnosis", "It passes.")
            named += "are explained by" in diagnosis
            print(f"{fault}: {diagnosis}", flush=True)
        print(f"One cause explains every failure for {named} of {len(faults)} faults.")


if __name__ == "__main__":
    print_diagnoses(sys.argv[1:] or FAULTS)
