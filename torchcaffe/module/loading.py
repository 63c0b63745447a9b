"""From a prototxt and its weights to a module."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ..core.collector import paused_collection
from ..core.devices import Device, usable_device
from ..core.precision import NARROW_TYPES
from ..formats import StoredBlob, StoredWeights
from ..graph import DefinitionLike, Graph, GraphParam, Node, Phase
from ..graph.dialects import settle
from ..graph.heads import renew
from ..graph.reading import definition_in, is_path, is_whole_model
from ..graph.reports import check_graph
from ..graph.weights import Match, checked_values, initial_tensor, match_weights
from ..runtime.site import Site
from .layer import layer_module
from .model import CaffeModule, files_of
from .selection import Selection
from .states import AnyWeights, State, match_state, opened, settled_by


@paused_collection()
def load(
    prototxt: DefinitionLike,
    weights: AnyWeights | None = None,
    *,
    outputs: str | Sequence[str] | None = None,
    num_outputs: Mapping[str, int] | None = None,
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

    `prototxt` is a path or the text itself; or a caffemodel, if its prototxt is lost. `weights` is
    a caffemodel, HDF5, a state_dict, or a .pt, .ckpt or .safetensors file.

    `outputs` names the blobs or layers to return, and drops the layers that they do not need.
    `num_outputs` gives the layers that it names a new size and random weights. A data layer's tops
    become inputs, with shapes from `input_shapes`. A layer that `weights` leaves out is an error;
    with `phase="train"` or `strict=False` it starts from its fillers, with a warning.
    `fork_options` says what a fork's files cannot tell; docs/forks.md lists them. `allow_python`
    lets Python layers be imported and run.
    """
    files = [Path(file).resolve() for file in (prototxt, weights) if is_path(file)]
    adopt = weights is None or is_path(weights)
    if weights is None and is_whole_model(prototxt):
        weights = prototxt
        prototxt = definition_in(prototxt)
    selection = Selection.of(
        prototxt, outputs, input_shapes, phase, level, stages, allow_python, num_outputs
    )
    like = torch.empty(0, dtype=dtype, device=usable_device(device, dtype))
    selection, source = with_weights(selection, weights, fork_options)
    graph, keys = selection.resolve()
    check_graph(graph)
    if isinstance(source, State):
        match, adopt = match_state(graph, keys, source), False  # its tensors may overlap
    else:
        match = match_weights(graph, source) if source else Match()
    renew(graph, match, selection.heads, from_torch=isinstance(source, State))
    strict = not graph.state.training if strict is None else strict
    stored = checked_values(graph, match, source.source, strict) if source else {}
    del source, match  # so that each stored blob is freed once it is copied
    tensors = {p: _tensor(p, stored.pop(p, None), like, adopt) for p in graph.params}
    model = assembled(selection, graph, keys, tensors, like)
    files_of(model).extend(files)
    return model


def with_weights(
    selection: Selection, weights: AnyWeights | None, fork_options: Iterable[str]
) -> tuple[Selection, StoredWeights | State | None]:
    """Opens the weights, and settles the definition by them."""
    source = None if weights is None else opened(weights)
    if isinstance(source, State):
        return settled_by(selection, source, fork_options)
    definition, _ = settle(selection.definition, source, fork_options)
    return replace(selection, definition=definition), source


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
