"""Drops the layers that only hand their bottom on, such as Dropout outside training."""

from dataclasses import replace

from ..program import Program


def drop_copies(program: Program) -> Program:
    steps, originals = [], dict[int, int]()
    for step in program.steps:
        bottoms = tuple(originals.get(value, value) for value in step.bottoms)
        if step.unit is not None and step.unit.layer.passes_through(step.unit.mode()):
            originals.update(dict.fromkeys(step.tops, bottoms[0]))
        else:
            steps.append(replace(step, bottoms=bottoms, overwrite=None))
    outputs = tuple(originals.get(value, value) for value in program.outputs)
    return Program(tuple(steps), program.inputs, outputs)
