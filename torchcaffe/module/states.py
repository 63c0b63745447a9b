"""Gives a graph's parameters the tensors of a state_dict, or of a checkpoint around one."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.blob import to_array
from ..core.shapes import show
from ..errors import WeightsError, quoted
from ..formats import StoredBlob, StoredLayer, StoredWeights, read_weights, state_files
from ..formats.files import FilePath
from ..graph import Graph, Node
from ..graph.dialects import settle
from ..graph.weights import Match, find_uncovered, is_settled_by_weights
from .selection import Selection

AnyWeights = FilePath | StoredWeights | Mapping[str, Any]

# A .safetensors file does not keep the order of its keys.
_BLOB_ORDER = ("mean_sum", "variance_sum", "weight_sum", "weight", "bias")


@dataclass(frozen=True)
class State:
    """A state_dict, with the name that errors give it."""

    entries: Mapping[str, Any]
    source: str


def opened(weights: AnyWeights) -> StoredWeights | State:
    """Weights of any kind. A file's content says which."""
    content: object = weights
    source = "the state_dict"
    if isinstance(weights, StoredWeights):
        return weights
    if isinstance(weights, str) or hasattr(weights, "__fspath__"):
        source = str(weights)
        if not (kind := state_files.kind_of(source)):
            return read_weights(source)
        content = state_files.read(source, kind)
    if not isinstance(content, Mapping):
        raise WeightsError(f"{source} is a {type(content).__name__}; give model.state_dict()")
    inner = content.get("state_dict")  # Lightning's, beside which callbacks may keep copies
    return State(dict(state_files.leaves(inner if isinstance(inner, Mapping) else content)), source)


def settled_by(
    selection: Selection, state: State, fork_options: Iterable[str]
) -> tuple[Selection, State]:
    """The net as those tensors show it to be, and them under the keys of its module."""
    _, keys = selection.resolve(stored_shapes={})
    state = _without_prefix(state, set(keys.values()))
    held = _by_module(state)
    layers = []
    nodes = sorted(keys, key=lambda node: node.origin or 0)
    for position, node in enumerate(nodes):
        # The next layer's blobs show that none of this one's are meant for it.
        if any(is_settled_by_weights(n.type) for n in nodes[max(position - 1, 0) : position + 1]):
            own = held[keys[node]]
            names = sorted(own, key=lambda name: (*_BLOB_ORDER, name).index(name))
            blobs = [_blob(own[name]) for name in names]
            layers.append(StoredLayer(node.name, dict(enumerate(blobs))))
    telling = StoredWeights(layers, source=state.source)
    definition, _ = settle(selection.definition, telling, fork_options)
    return replace(selection, definition=definition), state


def match_state(graph: Graph, keys: Mapping[Node, str], state: State) -> Match:
    match, held = Match(), _by_module(state)
    for node in (node for node in graph.nodes if node in keys and held[keys[node]]):
        own, names = held[keys[node]], [spec.name for spec in node.param_specs]
        # A file may hold a shared tensor once. A layer that it leaves out is uncovered.
        found = {p: _blob(own[n]) for n, p in zip(names, node.params, strict=True) if n in own}
        faults = [
            f"{param.spec.name} has shape {show(param.spec.shape)} in the definition, but "
            f"{show(blob.data.shape)} in the weights"
            for param, blob in found.items()
            if blob.data.shape != param.spec.shape
        ]
        faults += [
            f"its {param.spec.name} is shared with {param.owner.label}, but differs"
            for param, blob in found.items()
            if param in match.values
            and not np.array_equal(blob.data, match.values[param].data, equal_nan=True)
        ]
        if own.keys() - names:
            faults = [
                f"it has {quoted(names)}, but the weights have {quoted(own)}; write a model from "
                "to_torch, or one with changed layers, with converters.to_caffe"
            ]
        if faults:
            match.faults[node] = f"{node.label}: {faults[0]}"
        else:
            match.values.update(found)
    modules = set(keys.values())
    match.unused = [module for module, own in held.items() if own and module not in modules]
    strays = {tuple(int(np.prod(x.shape)) for x in held[name].values()) for name in match.unused}
    find_uncovered(graph, match, strays)
    return match


def _blob(value: Tensor | np.ndarray) -> StoredBlob:
    return StoredBlob(to_array(value) if isinstance(value, Tensor) else value)


def _by_module(state: State) -> dict[str, dict[str, Any]]:
    held: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in state.entries.items():
        if isinstance(value, Tensor | np.ndarray):
            module, _, name = key.partition(".")
            held[module][name] = value
    return held


def _without_prefix(state: State, modules: Collection[str]) -> State:
    """The entries under the attribute that held the model, such as "net." or "module."."""
    votes: Counter[str] = Counter()
    for key, value in state.entries.items():
        *path, _ = key.split(".")
        if isinstance(value, Tensor | np.ndarray) and path and path[-1] in modules:
            votes["".join(f"{part}." for part in path[:-1])] += 1
    most = max(votes.values(), default=0)
    prefixes = [prefix for prefix, count in votes.items() if count == most] or [""]
    first, *others = (
        {key.removeprefix(prefix): x for key, x in state.entries.items() if key.startswith(prefix)}
        for prefix in prefixes
    )
    if not all(_are_equal(first, other) for other in others):
        raise WeightsError(
            f"{state.source} has several copies of this net that differ, under {quoted(prefixes)}; "
            "give a dict with the entries of one"
        )
    return replace(state, entries=first)


def _are_equal(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return all(
        torch.equal(torch.as_tensor(value), torch.as_tensor(other[key]))
        for key, value in one.items()
        if isinstance(value, Tensor | np.ndarray) and key in other
    )
