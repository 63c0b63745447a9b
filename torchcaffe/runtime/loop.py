"""The loop that runs a Program."""

from collections.abc import Container, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import UsageError
from ..layers.context import Leeway
from ..layers.helpers import as_tuple, copied
from .conditions import PLAIN, Conditions
from .gauges import is_small, size_of
from .overwrites import deliver, flaw_of
from .program import Program, Step
from .repeats import Repeat, repeat_of
from .unit import Unit, is_unwatched

Children = Mapping[str, nn.Module | None]


class Trail(NamedTuple):
    """How the last plain call ran, up to its first step that cannot simply be repeated."""

    signature: object
    repeats: list[Repeat | None]
    owned: frozenset[int]  # at that point


class Runner:
    """Runs one program. Threads may share it."""

    def __init__(self, program: Program) -> None:
        self.program = program = program.renumbered()
        self._freed = program.last_uses()
        self._blanks = [None] * (program.value_count() - len(program.inputs))
        self._no_trail = self._trail = Trail(None, [None] * len(program.steps), frozenset())

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.program,)

    def forget(self) -> None:
        self._trail = self._no_trail

    def trail_for(self, inputs: Sequence[Any]) -> Trail | None:
        """That of its last plain call, if that had such inputs."""
        trail = self._trail
        return trail if _signature(inputs) == trail.signature else None

    def run(
        self,
        children: Children,
        inputs: Sequence[Tensor],
        conditions: Conditions,
        trail: Trail | None = None,
        laps: list[float] | None = None,
        sizes: list[Tensor] | None = None,
    ) -> list[Tensor]:
        """The outputs, each contiguous and in memory of its own.

        `laps` gets the time after each step. Compiled code cannot act on what it measures, so it
        trusts every step that it may, and adds the measures to `sizes`.
        """
        values: list[Any] = [*inputs, *self._blanks]
        if trail is None:
            trail = (conditions is PLAIN and self.trail_for(inputs)) or self._no_trail
        walk = None
        for step, freed, repeat in zip(self.program.steps, self._freed, trail.repeats, strict=True):
            if walk is not None or repeat is None or not repeat(children, values):
                if walk is None:
                    is_first = step is self.program.steps[0]
                    owned = trail.owned if repeat is None else ()
                    walk = _Walk(children, values, conditions, set(owned), sizes, is_first)
                walk.take(step, freed)
            if laps is not None:
                laps.append(perf_counter())

        if walk is None:
            return _handed_over(values, self.program.outputs, trail.owned, conditions)
        if conditions is PLAIN:
            self._remember(_signature(inputs), walk)
        outputs = _handed_over(values, self.program.outputs, walk.owned, conditions)
        if walk.probes:
            return deliver(outputs, walk.probes, [values[value] for value in walk.probed])
        return outputs

    def _remember(self, signature: object, walk: "_Walk") -> None:
        if walk.is_whole:
            repeats = [*walk.repeats, *self._no_trail.repeats[len(walk.repeats) :]]
            owned = walk.owned if walk.owned_at_break is None else walk.owned_at_break
            self._trail = Trail(signature, repeats, frozenset(owned))
        elif walk.repeats:  # the trail could be longer
            self.forget()


class _Walk:
    """The rest of one call, in which each step is looked at afresh."""

    def __init__(
        self,
        children: Children,
        values: list[Any],
        conditions: Conditions,
        owned: set[int],
        sizes: list[Tensor] | None,
        is_whole: bool,
    ) -> None:
        self._children, self._values, self._conditions = children, values, conditions
        self._sizes, self._all_small = sizes, True
        self.is_whole = is_whole
        self.owned = owned  # the values in memory that nothing else has seen or views
        self.probes: list[Tensor] = []
        self.probed: list[int] = []  # for each probe, the value that it stands for
        self.repeats: list[Repeat | None] = []
        self.owned_at_break: set[int] | None = None if conditions is PLAIN else set()

    def take(self, step: Step, freed: tuple[int, ...]) -> None:
        values, conditions = self._values, self._conditions
        bottoms = [values[value] for value in step.bottoms]
        flaw = None
        if conditions.recording:
            bottoms = [x.detach() if i in step.stopped else x for i, x in enumerate(bottoms)]
            flaw = None if step.overwrite is None else flaw_of(step.overwrite, self._children)
        for value in step.gauged:
            self._gauge(values[value])

        module = self._children[step.key] if step.unit is None else step.unit
        repeat, is_new = None, False
        if step.unit is not None or (not conditions.hooked and is_unwatched(module)):
            assert isinstance(module, Unit)
            finite, is_fixed = step.trusted and self._all_small, step.unit is not None
            leeway = Leeway(self._spare(step, freed), finite, step.any_zero, is_fixed)
            tops, prepared = module.run(bottoms, conditions, leeway, flaw)
            is_new = module.layer.makes_new_top
            if self.owned_at_break is None and prepared is not None and self._all_small:
                repeat = repeat_of(step, module, prepared, freed)
        else:
            assert module is not None
            given = bottoms if conditions.tracing else [x.contiguous() for x in bottoms]
            is_ours = flaw is not None and isinstance(module, Unit)
            tops = as_tuple(module(*given, flaw=flaw) if is_ours else module(*given))
            if len(tops) != len(step.tops):
                raise UsageError(
                    f"the module in the place of layer {step.key!r} gave {len(tops)} result(s), "
                    f"but the layer has {len(step.tops)} top(s)"
                )

        if repeat is not None:
            self.repeats.append(repeat)
        elif self.owned_at_break is None:
            self.owned_at_break = set(self.owned)
        if flaw is not None and step.overwrite is not None and flaw.probes:
            self.probes += flaw.probes
            self.probed += step.overwrite.finals
        for value, top in zip(step.tops, tops, strict=True):
            values[value] = top
        for value in step.tops if is_new else ():
            self.owned.add(value)
        for value in freed if is_new else (*freed, *step.bottoms):
            self.owned.discard(value)
        for value in freed:
            if value not in self.probed:
                values[value] = None

    def _spare(self, step: Step, freed: tuple[int, ...]) -> tuple[int, ...]:
        if self._conditions.recording or not self._conditions.tuned:
            return ()
        return tuple(
            position
            for position, value in enumerate(step.bottoms)
            if value in freed and value in self.owned and step.bottoms.count(value) == 1
        )

    def _gauge(self, x: Tensor) -> None:
        if self._sizes is not None:
            self._sizes.append(size_of(x))
        elif self._all_small:
            self._all_small = not self._conditions.tracing and is_small(x)


def _signature(inputs: Sequence[Any]) -> object:
    return [(x.shape, x.dtype, x.device) if type(x) is Tensor else object() for x in inputs]


def _handed_over(
    values: list[Any], outputs: Sequence[int], owned: Container[int], conditions: Conditions
) -> list[Tensor]:
    if conditions.exporting:
        return [values[value] for value in outputs]
    results = []
    for index, value in enumerate(outputs):
        is_own = value in owned and outputs.index(value) == index
        results.append(values[value].contiguous() if is_own else copied(values[value]))
    return results
