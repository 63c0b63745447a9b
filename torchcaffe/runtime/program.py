"""A net as a list of steps, in which each value is made once and never changes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .unit import Unit


class Overwrite(NamedTuple):
    """In-place layers that change what a step's gradient rests on."""

    writers: tuple[str, ...]  # their keys
    late: tuple[int, ...] = ()  # positions in `reads` of what its backward finds overwritten
    finals: tuple[int, ...] = ()  # the values that it finds there


@dataclass(frozen=True, eq=False)
class Step:
    """It runs its `unit`; or if it has none, whatever module the net then holds under `key`."""

    key: str
    bottoms: tuple[int, ...]
    tops: tuple[int, ...]
    unit: Unit | None = None
    stopped: tuple[int, ...] = ()  # the positions of the bottoms that get no gradient
    overwrite: Overwrite | None = None
    gauged: tuple[int, ...] = ()  # values to measure first; see passes/bounds.py
    trusted: bool = False  # while all that were measured are small, it cannot overflow
    any_zero: bool = False  # as in a layer's Leeway


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def with_steps(self, steps: Sequence[Step]) -> "Program":
        return replace(self, steps=tuple(steps))

    def value_count(self) -> int:
        """The lowest number that no value has, once it is `renumbered`."""
        return len(self.inputs) + sum(len(step.tops) for step in self.steps)

    def readers(self) -> dict[int, list[Step | None]]:
        """For each value, an entry for each use. None stands for the caller."""
        found: dict[int, list[Step | None]] = defaultdict(list)
        for step in self.steps:
            for value in step.bottoms:
                found[value].append(step)
        for value in self.outputs:
            found[value].append(None)
        return found

    def sole_readers(self) -> dict[int, Step]:
        return {v: uses[0] for v, uses in self.readers().items() if len(uses) == 1 and uses[0]}

    def last_uses(self) -> list[tuple[int, ...]]:
        """For each step, the values that nothing needs after it."""
        seen, found = set(self.outputs), []
        for step in reversed(self.steps):
            values = dict.fromkeys((*step.bottoms, *step.tops))
            found.append(tuple(value for value in values if value not in seen))
            seen.update(values)
        return found[::-1]

    def split(self, position: int) -> tuple["Program", "Program"]:
        """The steps before that position, and the rest, whose inputs are the former's outputs."""
        rest = Program.of_steps(self.steps[position:], self.outputs)
        return Program(self.steps[:position], self.inputs, rest.inputs), rest

    @staticmethod
    def of_steps(steps: Sequence[Step], outputs: Sequence[int]) -> "Program":
        """Its inputs are the values that the steps need and do not make, in order of use."""
        made = {value for step in steps for value in step.tops}
        used = dict.fromkeys([*(value for step in steps for value in step.bottoms), *outputs])
        return Program(tuple(steps), tuple(v for v in used if v not in made), tuple(outputs))

    def renumbered(self) -> "Program":
        """With the inputs first, and then the tops in order."""
        made = (*self.inputs, *(value for step in self.steps for value in step.tops))
        number = {value: index for index, value in enumerate(made)}.__getitem__

        def numbers(values: Sequence[int]) -> tuple[int, ...]:
            return tuple(map(number, values))

        steps = [
            Step(
                s.key,
                numbers(s.bottoms),
                numbers(s.tops),
                s.unit,
                s.stopped,
                s.overwrite and s.overwrite._replace(finals=numbers(s.overwrite.finals)),
                numbers(s.gauged),
                s.trusted,
                s.any_zero,
            )
            for s in self.steps
        ]
        return Program(tuple(steps), tuple(range(len(self.inputs))), numbers(self.outputs))
