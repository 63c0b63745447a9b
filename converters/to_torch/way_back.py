"""From a stock form back to the Caffe layers that it was, so that its weights keep their names."""

import ast
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchcaffe.errors import CaffeError, CaffeWarning
from torchcaffe.layers.forms import tensors_of
from torchcaffe.module import CaffeModule, LayerModule, load
from torchcaffe.module.stock import (
    StockModule,
    Trace,
    origin_of,
    selection_of_stock,
    stock_module,
    wiring_of,
)

from .expressions import Writer
from .forms import BATCH_NORMS

_HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (*BATCH_NORMS, nn.SyncBatchNorm)


def as_loaded(plain: StockModule) -> CaffeModule | None:
    """`load`'s module with the present weights, and with whatever was changed in a layer's place.

    None where that cannot be the same net.
    """
    if plain._forward_hooks or plain._forward_pre_hooks or "forward" in vars(plain):  # noqa: SLF001
        return None
    model, layers = _blank(plain, {}), origin_of(plain).layers
    if model is not None and (sizes := _new_sizes(plain, model)):
        model = _blank(plain, sizes) or model
    if model is None:
        return None
    scales = {trace.joined_to: key for key, trace in layers.items() if trace.joined_to}
    filled: dict[int, Tensor] = {}
    for key, trace in layers.items():
        if trace.joined_to:
            continue
        units = [model.get_submodule(name) for name in (key, scales.get(key)) if name]
        values = _values(plain, trace, units)
        if values is None or not _fill(units, values, filled):
            setattr(model, key, _piece(plain, key, trace))
            if key in scales:
                setattr(model, scales[key], nn.Identity())
    return model.to(next(plain.parameters(), torch.empty(0)).device).eval()


def _blank(plain: StockModule, sizes: Mapping[str, int]) -> CaffeModule | None:
    definition, options = selection_of_stock(plain).definition, origin_of(plain).options
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore", CaffeWarning)
            return load(definition, num_outputs=sizes or None, **options)
    except CaffeError:
        return None


def _new_sizes(plain: StockModule, model: CaffeModule) -> dict[str, int]:
    """Of heads that were swapped, and of layers that were pruned."""
    sizes = {}
    for key, trace in origin_of(plain).layers.items():
        module = getattr(plain, trace.holders[0], None) if trace.holders else None
        unit = model.get_submodule(key)
        if isinstance(module, _HEADS) and isinstance(unit, LayerModule):
            size = module.weight.shape[0]
            if unit.layer.describe().get("num_output", size) != size:
                sizes[trace.name] = size
    return sizes


def _values(plain: StockModule, trace: Trace, units: Sequence[Any]) -> list[Tensor] | None:
    """The parameters of a layer and of any Scale that it took in; None if it was changed."""
    if not all(_is_as_made(getattr(plain, name), made) for name, made in trace.children.items()):
        return None
    holders = [plain.get_submodule(name) for name in trace.holders]
    holder = holders[0] if len(holders) == 1 else nn.ModuleList(holders)
    if trace.unheld:
        values = list(trace.unheld)
        if len(units) == 1 and tensors_of(holder):
            return None
    else:
        values = list(units[0].layer.from_torch(holder)) if holders else []
    if len(units) > 1:
        weight, bias = holder.parameters()
        has_bias = len(units[1].site.params) > 1
        if not has_bias and bias.any():
            return None
        values += [weight, bias][: 1 + has_bias]
    return values


def _is_as_made(module: nn.Module, made: str | None) -> bool:
    """But for the sizes of its weights, which the Caffe net then checks."""
    hooked = (m._forward_hooks or m._forward_pre_hooks for m in module.modules())  # noqa: SLF001
    if made is None or any(hooked):
        return False
    try:
        now = Writer(shortens=True).constructor(module)
    except CaffeError:
        return False
    kinds = {text.partition("(")[0] for text in (now, made)}
    is_synced = isinstance(module, nn.SyncBatchNorm) and made.startswith("nn.BatchNorm")
    if isinstance(module, _HEADS + _NORMS) and (len(kinds) == 1 or is_synced):
        return _named_settings(now) == _named_settings(made)
    return now == made


def _named_settings(call: str) -> dict[str | None, str]:
    tree = ast.parse(call, mode="eval").body
    named = tree.keywords if isinstance(tree, ast.Call) else []
    only_in_training = ("momentum", "process_group")
    return {k.arg: ast.unparse(k.value) for k in named if k.arg not in only_in_training}


def _fill(units: Sequence[Any], values: Sequence[Tensor], filled: dict[int, Tensor]) -> bool:
    held = [getattr(unit, param.name) for unit in units for param in unit.site.params]
    if [x.numel() for x in held] != [x.numel() for x in values]:
        return False
    pairs = [(x, y.detach().reshape(x.shape).to(x)) for x, y in zip(held, values, strict=True)]
    if not all(torch.equal(filled.get(id(x), y), y) for x, y in pairs):
        return False  # they were shared, and are no more
    with torch.no_grad():
        for tensor, value in pairs:
            filled[id(tensor)] = tensor.copy_(value)
    return True


def _piece(plain: StockModule, key: str, trace: Trace) -> nn.Module:
    """What now computes that layer, as a module by itself."""
    wiring = wiring_of(plain)
    lines = tuple(line for line in wiring.statements if line.layer == key)
    if len(lines) == 1 and len(trace.children) == 1:
        return plain.get_submodule(next(iter(trace.children)))
    part = wiring._replace(inputs=trace.bottoms, statements=lines, outputs=trace.tops, keys=None)
    piece = stock_module("Piece", part, origin_of(plain))
    for name in trace.children:
        piece.add_module(name, plain.get_submodule(name))
    return piece
