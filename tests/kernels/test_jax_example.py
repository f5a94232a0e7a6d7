"""The manual's JAX example. It runs in a process of its own, since JAX does not survive a fork."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.servers import ROOT

CHECK = """
from tests import oracle, samples

x, g = (samples.tensor((2, 4, 5, 9), seed=seed, scale=100) for seed in (0, 1))
y = jax.jit(jax.vmap(layer))(x[None])[0]
gradient = jax.jit(jax.grad(lambda x: (layer(x) * g).sum()))(x)
x, g, y, gradient = (np.asarray(each).transpose(0, 3, 1, 2) for each in (x, g, y, gradient))
oracle.check(y, x, 5)
oracle.check(gradient, x, 5, g)
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX, of the extra `peers`")
def test_the_example_computes_and_differentiates():
    page = (ROOT / "docs" / "in-process.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(import jax\n[^`]*)```", page)
    subprocess.run([sys.executable, "-c", example + CHECK], cwd=ROOT, check=True)
