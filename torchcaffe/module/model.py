"""A Caffe net as an nn.Module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import Device, usable_device
from ..errors import quoted, warn
from ..formats import StoredWeights
from ..graph import DefinitionLike, Graph, GraphParam, Node, Phase
from ..graph.dialects import settle
from ..graph.weights import WeightsLike, initial_tensor, stored_values
from ..layers.base import as_tuple
from ..layers.tracing import in_row_order, is_eager_on_cpu, is_exporting
from .calling import NamedInputs
from .layer import LayerModule, is_unwatched
from .overwrites import deliver, overwrite
from .plan import plan_steps
from .selection import Selection


def load(
    prototxt: DefinitionLike,
    weights: WeightsLike | None = None,
    *,
    outputs: str | Sequence[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    phase: Phase = "test",
    level: int = 0,
    stages: Iterable[str] | None = None,
    strict: bool | None = None,
    device: Device = "cpu",
    dtype: torch.dtype = torch.float32,
    fork_options: Iterable[str] = (),
    allow_python: bool = False,
) -> "CaffeModule":
    """Load a Caffe model as an nn.Module, in eval mode unless `phase` is "train".

    `outputs` names the blobs to return, and drops the layers that they do not need. A data
    layer's tops become inputs, with shapes from `input_shapes`. A layer that `weights` leaves out
    is an error; with `phase="train"` or `strict=False` it starts from its fillers, with a warning.
    `fork_options` says what a fork's files cannot tell; docs/forks.md lists them. `allow_python`
    lets Python layers be imported and run.
    """
    definition, *stored = settle(prototxt, weights, fork_options)
    selection = Selection.of(definition, outputs, input_shapes, phase, level, stages, allow_python)
    adopt = not isinstance(weights, StoredWeights)
    model = build_module(selection, stored.pop(), strict, device, dtype, adopt)
    model._files = [Path(f).resolve() for f in (prototxt, weights) if isinstance(f, str | PathLike)]
    return model


def build_module(
    selection: Selection,
    weights: WeightsLike | None,
    strict: bool | None = None,
    device: Device = "cpu",
    dtype: torch.dtype = torch.float32,
    adopt: bool = False,
) -> "CaffeModule":
    like = torch.empty(0, dtype=dtype, device=usable_device(device, dtype))
    graph, keys = selection.resolve()
    graph.check()
    _warn_of_propagate_down(graph)
    stored = stored_values(graph, weights, not graph.state.training if strict is None else strict)
    del weights  # so that each stored blob is freed once it is copied
    tensors = {
        p: initial_tensor(p, stored.pop(p, None), dtype, like.device, adopt) for p in graph.params
    }
    return CaffeModule(selection, graph, keys, tensors, like).train(graph.state.training)


class CaffeModule(NamedInputs):
    """What `load` returns. Each layer is a submodule under its own name."""

    def __init__(
        self,
        selection: Selection,
        graph: Graph,
        keys: Mapping[Node, str],
        tensors: Mapping[GraphParam, Tensor],
        like: Tensor,
    ) -> None:
        shapes = {blob.name: graph.input_shapes[blob.name] for blob in graph.inputs}
        super().__init__(shapes, [blob.name for blob in graph.outputs], selection.source)
        # A new public attribute would need a place in keys.RESERVED, and so change stored keys.
        self.loss_weights = {b.name: b.loss_weight for b in graph.outputs if b.loss_weight}
        self._selection = selection
        self._files: list[Path] = []  # what it was loaded from, which no converter overwrites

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

    def _run(self, given: list[Any], extra: Sequence[Any], named: dict[str, Any]) -> Any:
        inputs = self._bind(given, extra, named, next(self.parameters(), None))
        values = dict(zip(self._input_slots, inputs, strict=True))
        probes: list[Tensor] = []
        probed: list[int] = []  # for each probe, the slot that will hold its blob's final value
        recording = torch.is_grad_enabled()
        # Where nobody watches, layers pass on any layout, and overwrite what only they can see.
        eager = not (torch.compiler.is_compiling() or is_exporting() or _has_global_hooks())
        may_spare = eager and not recording and _may_write_in_place(inputs)
        spare: set[int] = set()
        for step in self._steps:
            bottoms = [values[slot] for slot in step.bottoms]
            module = None if step.key is None else self._modules[step.key]
            tracked = probes if step.late and recording else None
            is_new = False
            if module is None:
                tops = tuple(bottoms * len(step.tops))
            elif eager and is_unwatched(module):
                free = [i for i in step.spent if step.bottoms[i] in spare] if spare else ()
                tops = module._tops(bottoms, tracked, free, step.gives_output)
                is_new = may_spare and module.layer.makes_new_top
            elif tracked is not None and isinstance(module, LayerModule):
                tops = as_tuple(module(*in_row_order(bottoms), probes=probes))
            else:
                tops = as_tuple(module(*in_row_order(bottoms)))
            if tracked is not None:
                probed += [slot for _, slot in step.late][: len(probes) - len(probed)]
            if may_spare:
                spare.difference_update(step.bottoms)
                spare.update(step.tops if is_new and not step.overwritten else ())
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
        return self._results(outputs)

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


def _may_write_in_place(inputs: Sequence[Tensor]) -> bool:
    """Autocast and torch.func may give a top another type or rank than its bottom."""
    return all(map(is_eager_on_cpu, inputs)) and not torch.is_autocast_enabled("cpu")


def _has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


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
