"""The least that a back end must do: a name, and `run`. It is slow, and computes in float64."""

import numpy as np

from service.kernels.backend import Backend


class PlainBackend(Backend):
    name = "plain"

    def run(self, plan, inputs, out):
        x, *given = (each.reshape(plan.shape).astype(np.float64) for each in inputs)
        d = plan.bias + plan.scale * window_sums(x * x, plan.sweeps)
        result = (given[0] if plan.gradient else x) * d**-plan.beta
        if plan.gradient:
            mirrored = [sweep.mirrored() for sweep in plan.sweeps]
            result -= plan.slope * x * window_sums(result * x / d, mirrored)
        out[...] = result.reshape(out.shape)


def window_sums(values, sweeps):
    for outer, length, inner, behind, ahead in sweeps:
        padded = np.pad(values.reshape(outer, length, inner), [(0, 0), (behind, ahead), (0, 0)])
        sums = sum(padded[:, at : at + length] for at in range(behind + ahead + 1))
        values = sums.reshape(values.shape)
    return values
