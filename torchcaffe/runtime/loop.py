"""The loop that runs a Program."""

from collections.abc import Container, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import UsageError
from ..layers import Layer
from ..layers.context import Leeway
from ..layers.helpers import as_tuple, copied
from ..layers.normalising import Tally
from .conditions import PLAIN, Conditions
from .gauges import is_small
from .normalising import run_natively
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

    def __init__(self, program: Program, keeps_layout: bool = False) -> None:
        """With `keeps_layout`, the outputs are left as the steps made them, for further steps."""
        self._keeps_layout = keeps_layout
        self.program = program = program.renumbered()
        self._freed = program.last_uses()
        self._sole_readers = _sole_readers(program)
        self._blanks = [None] * (program.value_count() - len(program.inputs))
        self._no_trail = self._trail = Trail(None, [None] * len(program.steps), frozenset())

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.program, self._keeps_layout)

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
    ) -> list[Tensor]:
        """The outputs, each contiguous and in memory of its own. `laps` gets each step's end."""
        values: list[Any] = [*inputs, *self._blanks]
        if trail is None:
            trail = (conditions is PLAIN and self.trail_for(inputs)) or self._no_trail
        walk = None
        steps = zip(self.program.steps, self._freed, trail.repeats, strict=True)
        try:
            for step, freed, repeat in steps:
                if walk is not None or repeat is None or not repeat(children, values):
                    if walk is None:
                        is_first = step is self.program.steps[0]
                        owned = set(trail.owned if repeat is None else ())
                        readers = self._sole_readers
                        walk = _Walk(children, values, conditions, owned, is_first, readers)
                    walk.take(step, freed)
                if laps is not None:
                    laps.append(perf_counter())
        finally:
            if walk is not None:
                walk.settle()

        if walk is None:
            return self._handed_over(values, trail.owned, conditions)
        if conditions is PLAIN:
            self._remember(_signature(inputs), walk)
        outputs = self._handed_over(values, walk.owned, conditions)
        if walk.probes:
            return deliver(outputs, walk.probes, [values[value] for value in walk.probed])
        return outputs

    def _handed_over(
        self, values: list[Any], owned: Container[int], conditions: Conditions
    ) -> list[Tensor]:
        outputs = self.program.outputs
        if conditions.exporting or self._keeps_layout:
            return [values[value] for value in outputs]
        results = []
        for index, value in enumerate(outputs):
            is_own = value in owned and outputs.index(value) == index
            results.append(values[value].contiguous() if is_own else copied(values[value]))
        return results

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
        is_whole: bool,
        sole_readers: Mapping[int, Step],
    ) -> None:
        self._sole_readers, self._tally = sole_readers, Tally() if conditions.is_eager else None
        self._unsaved: set[int] = set()  # the owned values that no backward will read
        self._done: set[Step | None] = set()  # the Scales that ran with their BatchNorms
        self._children, self._values, self._conditions = children, values, conditions
        self._all_small = True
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
            self._all_small = self._all_small and conditions.is_eager and is_small(values[value])

        module = self._children[step.key] if step.unit is None else step.unit
        repeat, is_new = None, False
        tops: Sequence[Tensor]
        if conditions.is_eager and step in self._done:
            tops, is_new = bottoms, True
            self._unsaved.update(step.tops)
        elif step.unit is not None or (not conditions.hooked and is_unwatched(module)):
            assert isinstance(module, Unit)
            layer, prepared = module.layer, None
            if layer.normalises_batches and (one := self._normalise(step, module, bottoms[0])):
                tops = one
            else:
                finite, is_fixed = step.trusted and self._all_small, step.unit is not None
                spare = () if flaw else self._spare(step, freed, layer)
                leeway = Leeway(spare, finite, step.any_zero, is_fixed)
                tops, prepared = module.run(bottoms, conditions, leeway, flaw)
            is_new = layer.makes_new_top
            if conditions.recording and is_new and not _may_save_top(layer):
                self._unsaved.update(step.tops)
            if self.owned_at_break is None and prepared is not None and self._all_small:
                repeat = repeat_of(step, module, prepared, freed)
        else:
            assert module is not None
            self.settle()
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

    def settle(self) -> None:
        """Bring the statistics of the layers so far up to date."""
        if self._tally is not None:
            self._tally.flush()

    def _normalise(self, step: Step, unit: Unit, x: Tensor) -> tuple[Tensor] | None:
        """A BatchNorm's top, if torch's own call gives it; or that of the Scale after it."""
        if self._tally is not None and step.unit is None and len(step.tops) == 1:
            reader = self._sole_readers.get(step.tops[0])
            is_free = reader and not (reader.unit or reader.stopped or reader.overwrite)
            follower = self._children[reader.key] if reader and is_free else None
            if result := run_natively(unit, x, follower, self._tally, self._conditions.recording):
                if result[1]:
                    self._done.add(reader)
                return result[:1]
        self.settle()
        return None

    def _spare(self, step: Step, freed: tuple[int, ...], layer: Layer) -> tuple[int, ...]:
        if self._conditions.recording:
            if not (self._conditions.is_eager and _needs_no_bottoms(layer)):
                return ()
            unsaved, readers = self._unsaved, self._sole_readers
            return tuple(i for i, v in enumerate(step.bottoms) if v in unsaved and v in readers)
        if not self._conditions.tuned:
            return ()
        return tuple(
            position
            for position, value in enumerate(step.bottoms)
            if value in freed and value in self.owned and step.bottoms.count(value) == 1
        )


def _sole_readers(program: Program) -> dict[int, Step]:
    """Of the values that no backward reads late, either."""
    late = {value for step in program.steps if step.overwrite for value in step.overwrite.finals}
    return {value: step for value, step in program.sole_readers().items() if value not in late}


def _may_save_top(layer: Layer) -> bool:
    return layer.reads_tops or layer.reads_own_overwrite


def _needs_no_bottoms(layer: Layer) -> bool:
    """Whether its backward does as well without them, so that it may work in place."""
    is_rectifier = layer.as_rectifier() is not None and layer.reads_own_overwrite
    return layer.adds_two_bottoms() or (is_rectifier and layer.survives_own_overwrite())


def _signature(inputs: Sequence[Any]) -> object:
    return [(x.shape, x.dtype, x.device) if type(x) is Tensor else object() for x in inputs]
