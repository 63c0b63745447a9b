"""What is exported: a working copy that judges the file, and a stock form to write it from."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from torchcaffe.errors import UsageError
from torchcaffe.formats.files import FilePath, refuse_overwriting
from torchcaffe.module import CaffeModule
from torchcaffe.module.model import files_of, selection_of
from torchcaffe.module.stock import StockModule, origin_of
from torchcaffe.runtime import OptimizedModule
from torchcaffe.runtime.net_module import source_of

from .check import random_inputs
from .destinations import keep_trained
from .probing import Shapes
from .running import copy_hooks, is_hooked, working_copy
from .to_torch.building import stock_form


@dataclass
class Subject:
    model: nn.Module
    shapes: Shapes
    source: str  # for messages
    title: str
    whites: dict[str, float | None] = field(default_factory=dict)  # of pictures; None for bytes

    @classmethod
    def of(
        cls, model: nn.Module, output: FilePath, shapes: Mapping[str, Sequence[int]] | None
    ) -> "Subject":
        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        nets = [module for module in modules if isinstance(module, CaffeModule | StockModule)]
        if not nets or any(isinstance(module, OptimizedModule) for module in modules):
            raise UsageError(
                "give a model from torchcaffe.load or to_torch, or a module that holds one; torch "
                "exports other modules itself"
            )
        for net in nets:
            refuse_overwriting(output, _files(net))
        keep_trained(output, model.state_dict().items())
        first = nets[0]
        if isinstance(first, CaffeModule):
            source, title = source_of(first), selection_of(first).definition.message.name
        else:
            source, title = origin_of(first).source, type(first).__name__
        given = {name: tuple(shape) for name, shape in (shapes or first.input_shapes).items()}
        if model is first and list(given) != first.input_names:
            raise UsageError(f"{source}: input_shapes must name {first.input_names}, in that order")
        return cls(working_copy(model), given, source, title or "net")

    def draw(self, shapes: Shapes) -> dict[str, Tensor]:
        inputs = dict(zip(shapes, random_inputs(shapes), strict=True))
        for name, white in self.whites.items():
            levels = (inputs[name] + 1) / 2 * (white or 255)
            inputs[name] = levels if white else levels.to(torch.uint8)
        return inputs


def _files(net: CaffeModule | StockModule) -> Sequence[FilePath]:
    return files_of(net) if isinstance(net, CaffeModule) else origin_of(net).files


class _Held(nn.Module):
    """Takes a loaded net's place in a module that holds it."""

    def __init__(self, loaded: CaffeModule) -> None:
        super().__init__()
        self.net = stock_form(loaded, keeps_layers=True)
        vars(self)["_loaded"] = loaded
        copy_hooks(loaded, self)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        return self.net(*inputs, *(named[name] for name in self.net.input_names[len(inputs) :]))

    def __getattr__(self, name: str) -> Any:
        """A layer that is called by itself stays as it is, as a stock form regroups layers."""
        if name == "net" or "_loaded" not in vars(self):
            return super().__getattr__(name)
        return getattr(vars(self)["_loaded"], name)


def stock_copy(model: nn.Module) -> nn.Module:
    """Layers that have no stock form, or have hooks, stay as they are."""
    if isinstance(model, CaffeModule) and not is_hooked(model):
        return stock_form(model, keeps_layers=True)
    memo: dict[int, Any] = {id(x): x for x in model.parameters()}
    memo |= {id(net): _Held(net) for net in model.modules() if isinstance(net, CaffeModule)}
    return copy.deepcopy(model, memo)
