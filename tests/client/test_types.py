"""What a type checker makes of the public calls."""

import subprocess
import sys

import pytest

from tests.servers import ROOT

_PROGRAM = """
from typing import Any, assert_type
import numpy as np
from numpy.typing import NDArray
from service import AsyncClient, Client, kernels, presets

async def use(x: NDArray[np.float16], client: Client, awaited: AsyncClient) -> None:
    assert_type(client.lrn(x, 5, layout="NHWC"), NDArray[np.float16])
    assert_type(client.lrn_grad(x, x, **presets.pytorch(5)), NDArray[np.float16])
    assert_type(await awaited.lrn(x, 5, out=x), NDArray[np.float16])
    assert_type(kernels.lrn(x, 5, backend="numpy"), NDArray[np.float16])
    assert_type(kernels.lrn_grad(x, x, **presets.caffe(3)), NDArray[np.float16])
    assert_type(kernels.lrn([1.0, 2.0], 5, layout="C"), Any)
    assert_type(client.shared_array(4), NDArray[Any])
"""


@pytest.mark.slow
def test_a_result_has_its_inputs_type(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
