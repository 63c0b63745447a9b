"""Finds the weights of layers that the chosen net lacks, but another phase, stage or level has."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcaffe.core.blob import to_tensor
from torchcaffe.errors import WeightsError, quoted
from torchcaffe.formats import StoredWeights
from torchcaffe.graph import Node
from torchcaffe.graph.weights import match_weights, spelling
from torchcaffe.module.selection import Selection

from .resolving import other_selections, resolve_for

OtherLayers = dict[Node, dict[str, Tensor]]  # each layer's blobs in order, by state_dict key


def in_weights(
    selection: Selection, weights: StoredWeights, unused: Collection[str], taken: Collection[str]
) -> OtherLayers:
    """Those of the `unused` layers that the definition has. Their keys must not be `taken`."""
    spell, taken, found = spelling(weights), set(taken), {}
    wanted = {spell(layer.name) for layer in selection.definition.message.layer} & set(unused)
    for other in other_selections(selection) if wanted else ():
        graph, keys = resolve_for(other, weights)
        values = match_weights(graph, weights).values
        for node in (node for node in graph.nodes if spell(node.name) in wanted and node.params):
            blobs = {
                f"{keys[node]}.{spec.name}": to_tensor(values[param].data).reshape(param.spec.shape)
                for spec, param in zip(node.param_specs, node.params, strict=True)
                if param in values
            }
            if len(blobs) == len(node.params) and taken.isdisjoint(blobs):
                found[node] = blobs
                taken.update(blobs)
        wanted -= {spell(node.name) for node in found}
    if wanted:
        raise WeightsError(
            f"{weights.source}: the weights of {quoted(sorted(wanted))}, which {selection.source} "
            "has in another phase, stage or level, cannot be converted; `torchcaffe inspect` in "
            "that phase says why. To leave them out, choose the net with phase= or --phase"
        )
    return found


def in_state(selection: Selection, state: Mapping[str, Any], spare: Collection[str]) -> OtherLayers:
    """The layers whose keys are all among the `spare` ones, with the right shapes."""
    found, spare = {}, {key for key in spare if isinstance(state[key], Tensor | np.ndarray)}
    for other in other_selections(selection) if spare else ():
        graph, keys = resolve_for(other, state)
        for node in (node for node in graph.nodes if node.params):
            shapes = {
                f"{keys[node]}.{spec.name}": param.spec.shape
                for spec, param in zip(node.param_specs, node.params, strict=True)
            }
            if all(key in spare and state[key].shape == shape for key, shape in shapes.items()):
                found[node] = {key: plain(state[key]).clone() for key in shapes}
                spare.difference_update(shapes)
    return found


def plain(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return to_tensor(value)
    return value.detach().to("cpu", torch.float32).contiguous()
