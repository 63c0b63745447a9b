"""Chooses the axes that an export leaves free, and the sizes to trace it and check it at."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations, islice

from torchcaffe.errors import ConversionError, warn

from .check import describe
from .probing import Shapes, ShapeTracer, TopShapes, batch_axes, resized

Axis = tuple[str, int]

# Odd steps come first, so that the second size has the other parity wherever the net allows one.
_STEPS = (*range(1, 32, 2), 2, 4, 8, 16, 32, 64)
_MOST_GROUPS = 256


@dataclass
class FreeSizes:
    names: dict[Axis, str]  # "batch", "length", "height" or "width"
    traced: Shapes
    checked: list[Shapes]


def choose_sizes(
    declared: Shapes,
    trace: ShapeTracer,
    source: str,
    free_batch: bool,
    free_size: bool,
    loops: bool,
) -> FreeSizes:
    """`loops` says whether the file can go through a sequence of any length."""
    sizes = FreeSizes({}, declared, [declared])
    if free_batch:
        sizes = _free_batch(declared, trace, source) or sizes
        if loops and trace.lengths:
            _free_length(sizes, trace)
    if free_size:
        _free_height_and_width(sizes, lambda shapes: trace(shapes, loops) is not None, source)
    return sizes


def _free_batch(declared: Shapes, trace: ShapeTracer, source: str) -> FreeSizes | None:
    for axes in _possible_batches(declared, bool(trace.lengths)):
        name, axis = axes[0]
        size = declared[name][axis]
        for batches in ((1, 2, 3), (size, 2 * size, 3 * size)):
            first, second, third = (resized(declared, dict.fromkeys(axes, n)) for n in batches)
            if any(trace(shapes) is None for shapes in (first, second, third)):
                continue
            doubled = resized(declared, dict.fromkeys(axes, 2 * size))
            joiner = _joiner(trace(declared) or [], trace(doubled) or [], axis, size)
            if joiner is None:
                return FreeSizes(dict.fromkeys(axes, "batch"), third, [first, second])
            warn(
                f"{source}: at another batch size, layer {joiner!r} would join the items, so the "
                "batch stays fixed; a Reshape keeps them apart with dim: 0"
            )
            return None
    if declared:
        warn(f"{source}: the net takes no other batch size, so it stays fixed")
    return None


def _possible_batches(declared: Shapes, has_sequences: bool) -> Iterator[list[Axis]]:
    if axes := batch_axes(declared):
        yield axes
    # A sequence has its batch on axis 1, and a static input beside it on axis 0.
    has_streams = has_sequences or any(len(shape) == 2 for shape in declared.values())
    if has_streams and (axes := batch_axes(declared, 1)):
        yield axes
        streams, others = declared[axes[0][0]][1], declared.keys() - dict(axes)
        if static := [(name, 0) for name in others if declared[name][:1] == (streams,)]:
            yield axes + static


def _free_length(sizes: FreeSizes, trace: ShapeTracer) -> None:
    base = sizes.checked[-1]
    axes = [
        (name, 0) for name, shape in base.items() if shape and shape[0] in (trace.lengths or ())
    ]
    axes = [axis for axis in axes if axis not in sizes.names]
    # An initial state looks like a sequence of one step.
    groups = (each for n in range(len(axes), 0, -1) for each in combinations(axes, n))
    for group in islice(groups, _MOST_GROUPS):
        longer = {(name, 0): base[name][0] + 2 for name, _ in group}
        shapes = resized(base, longer)
        if trace(shapes, any_length=True) is not None and trace(shapes) is None:
            sizes.names |= dict.fromkeys(group, "length")
            sizes.traced = resized(sizes.traced, longer)
            sizes.checked = [sizes.checked[0], shapes]
            return


def _joiner(declared: TopShapes, doubled: TopShapes, axis: int, batch: int) -> str | None:
    """The first layer that keeps its batch axis as it is, and adds more items to a later axis."""
    for (name, before), (_, after) in zip(declared, doubled, strict=False):
        if before[axis : axis + 1] == after[axis : axis + 1] in ((1,), (batch,)):
            later = zip(before[axis + 1 :], after[axis + 1 :], strict=False)
            if any(old != new and old != batch for old, new in later):  # or it only moved there
                return name
    return None


def _free_height_and_width(sizes: FreeSizes, takes: Callable[[Shapes], bool], source: str) -> None:
    base = sizes.checked[-1]
    pictures = [name for name, shape in base.items() if len(shape) >= 4 and shape[-2:] != (1, 1)]
    pictures = [name for name in pictures if base[name][-2:] == base[pictures[0]][-2:]]

    def grown(shapes: Shapes, steps: tuple[int, int]) -> Shapes:
        axes = [(name, len(base[name]) - 2 + i, steps[i]) for name in pictures for i in (0, 1)]
        return resized(shapes, {(name, axis): base[name][axis] + step for name, axis, step in axes})

    step = next((n for n in _STEPS if pictures and takes(grown(base, (n, n)))), None)
    if step is None:
        raise ConversionError(
            f"{source}: the net takes no other height and width than those of {describe(base)}, as "
            "happens with InnerProduct or Reshape; export it without free sizes"
        )
    for name in pictures:
        sizes.names |= {(name, len(base[name]) - 2): "height", (name, len(base[name]) - 1): "width"}
    # Traced well above the declared size, since torch fixes any size that it sees as 1.
    far = [grown(sizes.traced, steps) for steps in ((64, 128), (step, step))]
    sizes.traced = next(filter(takes, far), far[-1])
    sizes.checked = [sizes.checked[0], grown(base, (step, step))]
