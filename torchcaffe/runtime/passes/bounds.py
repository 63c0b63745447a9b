"""Finds the steps that cannot meet a NaN or overflow, and so may use kernels that would hide one.

Each layer says how much it can enlarge its values. Wherever that could come near an overflow, the
program measures the values as it runs. That is every dozen convolutions or so.
"""

import math
from dataclasses import replace

from ..gauges import SAFE, SMALL
from ..program import Program, Step


def trust_bounded_steps(program: Program) -> Program:
    bounds, steps = dict.fromkeys(program.inputs, math.inf), []
    trusting = [i for i, s in enumerate(program.steps) if s.unit and s.unit.layer.trusts_finite]
    last = trusting[-1] if trusting else -1
    for step in program.steps[: last + 1]:
        bound = _bound(step, bounds)
        if step.unit is not None and step.unit.layer.trusts_finite:
            gauged: tuple[int, ...] = ()
            if bound > SAFE:
                gauged = tuple(v for v in dict.fromkeys(step.bottoms) if bounds[v] > SMALL)
                bounds.update(dict.fromkeys(gauged, SMALL))
                bound = _bound(step, bounds)
            step = replace(step, gauged=gauged, trusted=bound <= SAFE)
        bounds.update(dict.fromkeys(step.tops, bound))
        steps.append(step)
    return program.with_steps([*steps, *program.steps[last + 1 :]])


def _bound(step: Step, bounds: dict[int, float]) -> float:
    largest = max((bounds[value] for value in step.bottoms), default=1.0)
    if step.unit is None or largest > SAFE:
        return math.inf
    bound = step.unit.top_bound(max(largest, 1.0))
    return bound if bound <= SAFE else math.inf  # also for NaN
