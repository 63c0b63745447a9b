"""Runs written source beside the model that it came from."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from torchcaffe.layers.plain.recurrent import Recurrence
from torchcaffe.module import CaffeModule, LayerModule
from torchcaffe.module.stock import StockModule, origin_of

from ..check import Check, compare, describe, random_inputs, repeatable, worst
from ..probing import Shapes, ShapeTracer, batch_axes, resized
from ..running import discrete_outputs, run, working_copy
from ..trees import tree_leaves


def check_source(
    written: nn.Module, plain: StockModule, loaded: CaffeModule | None, path: Path
) -> Check:
    """Against `loaded` if there is one. `plain` is a working copy."""
    sequences = [module for module in plain.modules() if isinstance(module, Recurrence)]
    if loaded is None:
        for module in sequences:
            module.kept = module.kept[:0, :0, :0]
        inputs = random_inputs(plain.input_shapes)
        want = dict(zip(plain.output_names, _results(plain, inputs), strict=True))
        return compare(path, describe(plain.input_shapes), want, _results(written, inputs))

    loaded, checks = working_copy(loaded), []
    want_inside, got_inside = _meet_before_choices(loaded, plain, written)
    for shapes in [plain.input_shapes] if sequences else _batches(loaded):
        inputs = random_inputs(shapes)
        got = _results(written, inputs)
        with repeatable():
            want = run(loaded, inputs)
        got = [*(got_inside[name] for name in want_inside), *got]
        checks.append(
            compare(path, describe(shapes), want_inside | want, got, discrete_outputs(loaded))
        )
    return worst(checks)


def _results(model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
    with repeatable():
        return tree_leaves(model(*inputs))


def _batches(model: CaffeModule) -> list[Shapes]:
    declared, takes = dict(model.input_shapes), ShapeTracer(model, model.input_shapes)
    axes = batch_axes(declared)
    sizes = [min(declared[name][0], 2) + more for name, _ in axes[:1] for more in (0, 1)]
    batches = [resized(declared, dict.fromkeys(axes, size)) for size in sizes]
    return [shapes for shapes in batches if takes(shapes) is not None] or [declared]


def _meet_before_choices(
    loaded: CaffeModule, plain: StockModule, written: nn.Module
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Rounding reorders near ties in NMS. So its bottoms are compared, and then made the same."""
    want: dict[str, Tensor] = {}
    got: dict[str, Tensor] = {}

    def note(names: Sequence[str], _: nn.Module, bottoms: Sequence[Tensor]) -> None:
        if len(names) == len(bottoms):
            got.update(zip(names, bottoms, strict=True))

    def swap(names: Sequence[str], _: nn.Module, bottoms: Sequence[Tensor]) -> object:
        pairs = list(zip(names, bottoms, strict=True))
        if not all(name in got and got[name].shape == x.shape for name, x in pairs):
            return None
        want.update(pairs)
        return tuple(got[name] for name in names)

    for key, trace in origin_of(plain).layers.items():
        layer = loaded.get_submodule(key)
        if isinstance(layer, LayerModule) and layer.layer.shapes_depend_on_values:
            names = [f"bottom {index} of {trace.name}" for index in range(len(trace.bottoms))]
            for child in list(trace.children)[:1]:
                written.get_submodule(child).register_forward_pre_hook(partial(note, names))
                layer.register_forward_pre_hook(partial(swap, names))
    return want, got
