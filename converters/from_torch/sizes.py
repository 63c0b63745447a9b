"""Finds the input axes along which a written net is right at the example's size only.

An axis stays free only if, at other sizes, nothing changes that a layer was written for, the
module's code learns nothing new, and the results agree.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from torchcaffe.errors import ConversionError
from torchcaffe.graph import Graph
from torchcaffe.graph.reports import problems_of
from torchcaffe.layers.helpers import differ_only_in_ones

from ..check import repeatable
from ..probing import Shapes, resized
from ..running import working_copy
from .size_reads import SizeReads, size_reads
from .trials import Trials
from .verifying import compare

Axis = tuple[str, int]

_GROWTH = 64  # at least, so that it still shows after a net's strides
_LARGE_BATCH = 4099


@dataclass
class _Outcome:
    shapes: Shapes
    reads: SizeReads
    wanted: dict[str, Tensor] | None  # None where the module fails


def axes_to_fix(trials: Trials, assumed: Sequence[Axis]) -> list[Axis]:
    """`assumed` has the blobs and axes whose sizes the layers were written for."""
    base, original = _outcome(trials, trials.example), trials.graph(trials.example)
    by_value = _agrees(trials, base, by_value=True)  # a random module never does

    def is_safe(shapes: Shapes, is_batch: bool) -> bool:
        graph = trials.graph(shapes)
        misfit = _needs_other_weights(graph, original)
        if (problems_of(graph) and not misfit) or _any_resized(assumed, graph, original):
            return False
        other = _outcome(trials, shapes)
        if not _start_alike(other.reads.sliced, base.reads.sliced):
            return False
        # Nearly every module asks for its batch size, and only to pass it on to `view`.
        asks = not _start_alike(other.reads.asked, base.reads.asked)
        if asks and (not is_batch or _branches_on_batch(trials)):
            return False
        if misfit:
            return other.wanted is None  # the net's weights refuse it, as the module's do
        return _agrees(trials, other, by_value)

    fixed: list[Axis] = []
    if batch := trials.batch:
        size = base.shapes[batch[0][0]][trials.batch_axis]
        single, more = (resized(base.shapes, dict.fromkeys(batch, n)) for n in (1, size + 1))
        if not (is_safe(more, is_batch=True) and (size == 1 or is_safe(single, is_batch=True))):
            fixed += batch
        elif size > 1 and (quicker := _outcome(trials, single)).wanted is not None:
            base = quicker

    alike: dict[tuple[int, int], list[Axis]] = defaultdict(list)
    for name, shape in base.shapes.items():
        for axis, size in enumerate(shape):
            if size and (name, axis) not in batch:
                alike[axis, size].append((name, axis))
    for (_, size), axes in alike.items():
        # A multiple keeps what the size is divisible by.
        shapes = resized(base.shapes, dict.fromkeys(axes, size * (2 + _GROWTH // size)))
        if not is_safe(shapes, is_batch=False):
            fixed += axes
    return fixed


def second_shapes(trials: Trials) -> Shapes:
    """Another batch, and another height and width, as far as the written net takes them."""
    shapes = trials.example
    original = trials.graph(shapes)
    planes = [(name, axis) for name, shape in shapes.items() for axis in (2, 3) if len(shape) > 3]
    for axes in filter(None, (trials.batch, planes)):
        other = resized(shapes, {(name, axis): shapes[name][axis] + 1 for name, axis in axes})
        graph = trials.graph(other)
        if not (problems_of(graph) or _needs_other_weights(graph, original)):
            shapes = other
    return shapes


def _outcome(trials: Trials, shapes: Shapes) -> _Outcome:
    args = trials.draw(shapes)
    with size_reads(trials.model) as reads:
        try:
            wanted = trials.run_model(args)
        except Exception:  # a module may refuse a size in any way
            wanted = None
    return _Outcome(shapes, reads, wanted)


def _branches_on_batch(trials: Trials) -> bool:
    """Whether the module does something else for a very large batch. Nothing is computed."""

    def calls(shapes: Shapes) -> list[object]:
        ghost = working_copy(trials.model, "meta")
        args = trials.arguments(shapes, lambda x, shape: x.new_empty(shape, device="meta"))
        with size_reads(ghost) as reads, repeatable(), suppress(Exception):  # it may need values
            ghost(*args)
            reads.calls.append("end")
        return reads.calls

    large = resized(trials.example, dict.fromkeys(trials.batch, _LARGE_BATCH))
    try:
        return not _start_alike(calls(large), calls(trials.example))
    except (RuntimeError, TypeError):  # it cannot be copied, so there is no telling
        return True


def _agrees(trials: Trials, outcome: _Outcome, by_value: bool) -> bool:
    if outcome.wanted is None:
        return False
    args = trials.draw(outcome.shapes)
    pairs = list(zip(outcome.wanted.values(), trials.run_net(args), strict=True))
    # `squeeze()` drops a batch of 1, and the values are the same.
    is_single = any(shape[:1] == (1,) for shape in outcome.shapes.values())
    if not all(
        want.shape == got.shape or (is_single and differ_only_in_ones(want.shape, got.shape))
        for want, got in pairs
    ):
        return False
    try:
        if by_value:
            compare(trials, args, outcome.wanted, [got.reshape(want.shape) for want, got in pairs])
    except ConversionError:
        return False
    return True


def _needs_other_weights(graph: Graph, original: Graph) -> bool:
    return any(
        [spec.shape for spec in new.param_specs] != [spec.shape for spec in old.param_specs]
        for new, old in zip(graph.nodes, original.nodes, strict=True)
        if new.ready
    )


def _any_resized(axes: Sequence[Axis], graph: Graph, original: Graph) -> bool:
    new, old = ({b.name: b.shape for b in each.blobs if b.shape} for each in (graph, original))
    return any(new[name][axis] != old[name][axis] for name, axis in axes if name in new)


def _start_alike(a: Sequence[object], b: Sequence[object]) -> bool:
    """A run that failed has read less."""
    return all(x == y for x, y in zip(a, b, strict=False))
