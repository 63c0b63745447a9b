"""From a prototxt and its weights to a module."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from ..core.collector import paused_collection
from ..core.devices import Device, usable_device
from ..core.precision import NARROW_TYPES
from ..formats import StoredBlob, StoredWeights
from ..graph import DefinitionLike, Graph, GraphParam, Node, Phase
from ..graph.dialects import settle
from ..graph.reports import check_graph
from ..graph.weights import WeightsLike, initial_tensor, stored_values
from ..runtime.site import Site
from .layer import layer_module
from .model import CaffeModule, files_of
from .selection import Selection


@paused_collection()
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
) -> CaffeModule:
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
    # Handed over without a name, so that each stored blob is freed once it is copied.
    model = build_module(selection, stored.pop(), strict, device, dtype, adopt=adopt)
    files_of(model).extend(
        Path(file).resolve() for file in (prototxt, weights) if isinstance(file, str | PathLike)
    )
    return model


def build_module(
    selection: Selection,
    weights: WeightsLike | None,
    strict: bool | None = None,
    device: Device = "cpu",
    dtype: torch.dtype = torch.float32,
    *,
    adopt: bool = False,
) -> CaffeModule:
    like = torch.empty(0, dtype=dtype, device=usable_device(device, dtype))
    graph, keys = selection.resolve()
    check_graph(graph)
    stored = stored_values(graph, weights, not graph.state.training if strict is None else strict)
    del weights
    tensors = {p: _tensor(p, stored.pop(p, None), like, adopt) for p in graph.params}
    return assembled(selection, graph, keys, tensors, like)


def assembled(
    selection: Selection,
    graph: Graph,
    keys: Mapping[Node, str],
    values: Mapping[GraphParam, Tensor],
    like: Tensor,
) -> CaffeModule:
    """The module of a checked graph, which takes those tensors over."""
    held = {p: nn.Parameter(x, p.lr_mult != 0) if p.spec.learned else x for p, x in values.items()}
    layers = {
        keys[node]: layer_module(
            node.layer, Site.of(node, selection.source), [held[p] for p in node.params], like
        )
        for node in graph.nodes
        if node in keys
    }
    return CaffeModule(selection, graph, keys, layers).train(graph.state.training)


def _tensor(param: GraphParam, stored: StoredBlob | None, like: Tensor, adopt: bool) -> Tensor:
    is_statistic = like.dtype in NARROW_TYPES and not param.spec.learned
    dtype = torch.float32 if is_statistic else like.dtype
    return initial_tensor(param, stored, dtype, like.device, adopt)
