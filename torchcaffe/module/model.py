"""A Caffe net as an nn.Module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..blob import to_tensor
from ..devices import Device, usable_device
from ..errors import UsageError, quoted, warn
from ..graph import DefinitionLike, Graph, GraphParam, Node, Phase
from ..graph.weights import WeightsLike, initial_tensor, stored_values
from ..layers.base import as_tuple
from .layer import LayerModule
from .overwrites import deliver, overwrite
from .plan import plan_steps
from .selection import Selection
from .signature import with_signature


def load(
    prototxt: DefinitionLike,
    weights: WeightsLike | None = None,
    *,
    outputs: str | Sequence[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    phase: Phase = "test",
    level: int = 0,
    stages: Iterable[str] | None = None,
    strict: bool = False,
    device: Device = "cpu",
    dtype: torch.dtype = torch.float32,
) -> "CaffeModule":
    """Load a Caffe model as an nn.Module, in eval mode unless `phase` is "train".

    `outputs` names the blobs to return, and drops the layers that they do not need. A data
    layer's tops become inputs, with shapes from `input_shapes`. Layers that `weights` does not
    cover start from their fillers, with a warning, or with `strict` an error.
    """
    like = torch.empty(0, dtype=dtype, device=usable_device(device, dtype))
    selection = Selection.of(prototxt, outputs, input_shapes, phase, level, stages)
    graph, keys = selection.resolve()
    graph.check()
    _warn_of_propagate_down(graph)
    stored = stored_values(graph, weights, strict)
    tensors = {p: initial_tensor(p, stored.pop(p, None), dtype, like.device) for p in graph.params}
    model = CaffeModule(selection, graph, keys, tensors, like).train(graph.state.training)
    model._files = [Path(f).resolve() for f in (prototxt, weights) if isinstance(f, str | PathLike)]
    return model


class CaffeModule(nn.Module):
    """What `load` returns. Each layer is a submodule under its own name.

    Call it with its inputs by position or by blob name. It returns its one output as a tensor,
    or several as a dict by blob name.
    """

    def __init__(
        self,
        selection: Selection,
        graph: Graph,
        keys: Mapping[Node, str],
        tensors: Mapping[GraphParam, Tensor],
        like: Tensor,
    ) -> None:
        super().__init__()
        # A new public attribute would need a place in keys.RESERVED, and so change stored keys.
        self.input_names = [blob.name for blob in graph.inputs]
        self.output_names = [blob.name for blob in graph.outputs]
        self.input_shapes = {name: graph.input_shapes[name] for name in self.input_names}
        self.loss_weights = {b.name: b.loss_weight for b in graph.outputs if b.loss_weight}
        self._selection, self._source = selection, selection.source
        self._files: list[Path] = []  # what it was loaded from, which no converter overwrites
        self.__class__ = with_signature(CaffeModule, self.input_names)

        slots = {blob: slot for slot, blob in enumerate(graph.blobs)}
        self._input_slots = [slots[blob] for blob in graph.inputs]
        self._output_slots = [slots[blob] for blob in graph.outputs]
        tensors = {
            param: nn.Parameter(tensor, param.lr_mult != 0) if param.spec.learned else tensor
            for param, tensor in tensors.items()
        }
        steps = plan_steps(graph, keys, slots)
        self._steps = list(steps.values())
        for node, step in steps.items():
            if step.key is not None:
                own = [tensors[param] for param in node.params]
                late = tuple(position for position, _ in step.late)
                self.add_module(step.key, LayerModule(node, own, self._source, like, late))

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self.input_names,), self.__getstate__()

    def _run(self, given: list[Any], extra: Sequence[Any], named: dict[str, Any]) -> Any:
        values = dict(zip(self._input_slots, self._bind(given, extra, named), strict=True))
        probes: list[Tensor] = []
        probed: list[int] = []  # for each probe, the slot that will hold its blob's final value
        for step in self._steps:
            bottoms = [values[slot] for slot in step.bottoms]
            if step.key is None:
                tops = tuple(bottoms * len(step.tops))
            else:
                module = getattr(self, step.key)
                if step.late and isinstance(module, LayerModule) and torch.is_grad_enabled():
                    tops = as_tuple(module(*bottoms, probes=probes))
                    probed += [slot for _, slot in step.late][: len(probes) - len(probed)]
                else:
                    tops = as_tuple(module(*bottoms))
            for slot, top in zip(step.tops, tops, strict=True):
                values[slot] = top
            for slot, written in step.overwritten:
                values[slot] = overwrite(values[slot], values[written])
            for slot in step.freed:
                if slot not in probed:
                    del values[slot]
        outputs = [values[slot] for slot in self._output_slots]
        if probes:
            outputs = deliver(outputs, probes, [values[slot] for slot in probed])
        if len(outputs) == 1:
            return outputs[0]
        return dict(zip(self.output_names, outputs, strict=True))

    def _bind(self, given: list[Any], extra: Sequence[Any], named: dict[str, Any]) -> list[Tensor]:
        names = self.input_names
        missing = [name for name, value in zip(names, given, strict=True) if value is None]
        if extra or sorted(named) != sorted(missing):
            absent = quoted([name for name in missing if name not in named])
            surplus = len(extra) + len([name for name in named if name not in missing])
            raise UsageError(
                f"{self._source}: the inputs are {quoted(names)}; the call lacks {absent}, and "
                f"has {surplus} other argument(s)"
            )
        reference = next(self.parameters(), None)
        return [
            self._as_input(name, named.get(name, value), reference)
            for name, value in zip(names, given, strict=True)
        ]

    def _as_input(self, name: str, value: Any, reference: Tensor | None) -> Tensor:
        wide = reference is not None and reference.dtype == torch.float64
        exact_dtype = torch.float64 if wide else torch.float32
        if isinstance(value, np.ndarray):
            value = to_tensor(value, exact_dtype)
            value = value if reference is None else value.to(reference)
        if not isinstance(value, Tensor):
            raise UsageError(f"input {name!r} must be a tensor, not {type(value).__name__}")
        if not value.is_floating_point():
            value = value.to(exact_dtype)  # Caffe keeps labels and indices as floats too
        elif reference is not None and not _goes_with(value, reference):
            raise UsageError(
                f"input {name!r} is {value.dtype}, but the model is {reference.dtype}; "
                "convert one of them with .to()"
            )
        if reference is not None and value.device != reference.device:
            raise UsageError(
                f"input {name!r} is on {value.device}, but the model is on {reference.device}; "
                "move one of them with .to()"
            )
        return value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Torch converts each holder's tensor by itself, which can part what layers share.
        held = [
            (module, name, id(tensor))
            for module in self.children()
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
        ]
        super()._apply(fn, recurse)
        converted: dict[int, Tensor] = {}
        for module, name, identity in held:
            setattr(module, name, converted.setdefault(identity, getattr(module, name)))
        return self

    def extra_repr(self) -> str:
        return f"inputs={self.input_shapes}, outputs={self.output_names}"


def _goes_with(value: Tensor, parameter: Tensor) -> bool:
    if value.dtype == parameter.dtype:
        return True
    if torch.float64 in (value.dtype, parameter.dtype):
        return False
    may_be_labels = value.dim() < 3 and value.dtype == torch.float32  # which half would round
    return may_be_labels or torch.is_autocast_enabled(value.device.type)


def _blank(input_names: Sequence[str]) -> Any:
    """What pickle and deepcopy fill."""
    return object.__new__(with_signature(CaffeModule, input_names))


def _warn_of_propagate_down(graph: Graph) -> None:
    learning, stoppers = set(), []
    for node in graph.nodes:
        flags = list(node.message.propagate_down) or [True] * len(node.bottoms)
        fed = [index for index, bottom in enumerate(node.bottoms) if bottom in learning]
        if any(not flags[index] and index not in node.layer.refused_bottoms for index in fed):
            stoppers.append(node.name)
        if fed or any(param.lr_mult for param in node.params):
            learning.update(node.tops)
    if stoppers and not graph.definition.message.force_backward:
        warn(
            f"{graph.definition.source}: the module follows autograd, so gradients pass "
            f"propagate_down: false in {quoted(stoppers)}; torchcaffe.Net obeys it"
        )
