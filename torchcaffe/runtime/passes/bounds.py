"""Finds the steps that cannot meet a NaN or overflow, and so may use kernels that would hide one.

Each layer says how much it can enlarge its values. Wherever that could come near an overflow, the
program measures the values as it runs. That is every dozen convolutions or so.
"""

import math
from dataclasses import replace

from ..gauges import SAFE, SMALL
from ..program import Program, Step
from .products import FusedProduct


def trust_bounded_steps(program: Program) -> Program:
    bounds, steps = dict.fromkeys(program.inputs, math.inf), []
    for step in program.steps:
        bound = _bound(step, bounds)
        if step.unit is not None and step.unit.layer.trusts_finite:
            gauged: tuple[int, ...] = ()
            if bound > SAFE and _needs_gauge(step):
                gauged = tuple(v for v in dict.fromkeys(step.bottoms) if bounds[v] > SMALL)
                bounds.update(dict.fromkeys(gauged, SMALL))
                bound = _bound(step, bounds)
            step = replace(step, gauged=gauged, trusted=bound <= SAFE)
        bounds.update(dict.fromkeys(step.tops, bound))
        steps.append(step)
    return program.with_steps(steps)


def _needs_gauge(step: Step) -> bool:
    """Other layers gain less from trust than a measurement would cost."""
    layer = None if step.unit is None else step.unit.layer
    return isinstance(layer, FusedProduct) and layer.needs_gauge


def _bound(step: Step, bounds: dict[int, float]) -> float:
    largest = max((bounds[value] for value in step.bottoms), default=1.0)
    if step.unit is None or largest > SAFE:
        return math.inf
    bound = step.unit.top_bound(max(largest, 1.0))
    return bound if bound <= SAFE else math.inf  # also for NaN
