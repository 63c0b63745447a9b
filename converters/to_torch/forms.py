"""Asks each step of a loaded model for its stock form."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor, nn

from torchcaffe.errors import CaffeError, ConversionError
from torchcaffe.layers.forms import Branches, ForEach, Form, holding, tensors_of
from torchcaffe.layers.plain.affine import Scale
from torchcaffe.module import CaffeModule
from torchcaffe.runtime.net_module import program_of, source_of
from torchcaffe.runtime.program import Step
from torchcaffe.runtime.unit import Unit, is_unwatched

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass
class Formed:
    step: Step
    unit: Unit | None  # None for a module that the user put in a layer's place
    form: Form
    sources: list[Tensor] = field(default_factory=list)  # as the loaded model holds them
    joined_to: "Formed | None" = None
    unheld: tuple[Tensor, ...] = ()

    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(modules_in(self.form)))

    def holders(self) -> list[nn.Module]:
        return [module for module in self.modules() if tensors_of(module)]


def forms_of(model: CaffeModule, keeps_layers: bool) -> list[Formed]:
    """One for each step that has a top. Layers that have no form are kept, or all refused."""
    program, children = program_of(model), dict(model.named_modules(remove_duplicate=False))
    steps = [(step, step.unit or children[step.key]) for step in program.steps if step.tops]
    holdings = Counter(id(x) for _, module in steps for x in _sources(module))
    formed, refusals = [], []
    for step, module in steps:
        try:
            formed.append(_formed(step, module, model.training, holdings))
        except CaffeError as error:
            if keeps_layers:
                formed.append(Formed(step, None, copy.deepcopy(module)))
            else:
                refusals.append(f"{_label(step, module)}: {error}")
    if refusals:
        raise ConversionError(
            f"{source_of(model)}: this net has no stock form:\n  " + "\n  ".join(refusals) + "\n"
            "Stop before those layers with outputs=[...] or --blob, or give a layer of your own "
            "an as_torch method."
        )
    by_step, readers = {item.step: item for item in formed}, program.sole_readers()
    for item in formed:
        if (
            reader := by_step.get(readers.get(item.step.tops[0], item.step))
        ) is not item and reader:
            _join(item, reader, holdings)
    return formed


def modules_in(form: Form) -> Iterator[nn.Module]:
    if isinstance(form, nn.Module):
        yield form
    elif isinstance(form, ForEach):
        yield from modules_in(form.form)
    elif not callable(form):
        for part in form.forms if isinstance(form, Branches) else form:
            yield from modules_in(part)


def _sources(module: nn.Module) -> list[Tensor]:
    params = module.site.params if isinstance(module, Unit) else ()
    return [getattr(module, param.name) for param in params]


def _label(step: Step, module: nn.Module) -> str:
    if isinstance(module, Unit):
        return f"layer {module.name!r} ({module.site.type})"
    return f"layer {step.key!r}"


def _formed(step: Step, unit: nn.Module, training: bool, holdings: Mapping[int, int]) -> Formed:
    if not isinstance(unit, Unit):
        if any(isinstance(inner, Unit) for inner in unit.modules()):
            raise ConversionError("it wraps one of our layers; wrap it after to_torch instead")
        return Formed(step, None, copy.deepcopy(unit))
    if not is_unwatched(unit):
        raise ConversionError("its hooks would be lost; remove them, and add them to the result")
    sources, layer = _sources(unit), unit.layer
    is_shared = any(holdings[id(x)] > 1 for x in sources)
    tensors = [x.detach().requires_grad_(x.requires_grad) for x in unit.tensors()]
    make = layer.as_tied_torch if is_shared else layer.as_torch
    form = make(unit.site.bottom_shapes, *tensors)
    if form is None:
        raise ConversionError("no form in plain PyTorch is known for it")
    item = Formed(step, unit, form, sources)
    _set_mode(item, unit, training)
    return item


def _set_mode(item: Formed, unit: Unit, training: bool) -> None:
    """A layer that acts as in TRAIN within a TEST net must go on so after `eval()`."""
    for module in item.modules():
        # Only with stored statistics is a BatchNorm a fixed factor and offset.
        is_norm = isinstance(module, BATCH_NORMS)
        mode = unit.affine() is None and module.track_running_stats if is_norm else unit.mode()
        module.train(bool(mode) and training)
        if mode and not training and is_norm:
            item.unheld = tuple(x.detach().clone() for x in item.sources)
            module.track_running_stats = False  # type: ignore[assignment]
            for name in ("running_mean", "running_var", "num_batches_tracked"):
                setattr(module, name, None)
        elif mode and not training and module is item.form and isinstance(module, nn.Dropout):
            item.form = lambda x, ratio=module.p: F.dropout(x, ratio)
        elif mode:
            module.train()


def _join(first: Formed, second: Formed, holdings: Mapping[int, int]) -> None:
    """A BatchNorm takes in the Scale that alone reads it."""
    norm, scale = first.form, second.form
    if not (isinstance(norm, BATCH_NORMS) and type(scale) is Scale and first.unit and second.unit):
        return
    rank = len(second.unit.site.bottom_shapes[0])
    by_channel = scale.shape == (norm.num_features,) and scale.trailing == rank - 2
    if norm.affine or not by_channel or second.step.stopped:
        return
    if len({holdings[id(x)] for x in (*first.sources, *second.sources)}) > 1:
        return  # only one of the two is shared
    norm.affine = True
    norm.weight, norm.bias = scale.weight, nn.Parameter(scale.weight.detach() * 0, False)
    holding(norm, bias=scale.bias)
    second.form, second.joined_to = [], first
