"""Caffe's weights to and from state_dicts, bit for bit."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from torchcaffe.core.blob import to_array
from torchcaffe.core.options import listed
from torchcaffe.core.shapes import Shape, show
from torchcaffe.errors import WeightsError, quoted, warn
from torchcaffe.formats import (
    StoredBlob,
    StoredLayer,
    write_weights,
)
from torchcaffe.formats.files import FilePath, refuse_overwriting, replacing
from torchcaffe.graph import DefinitionLike, Graph, GraphParam, Node, Phase
from torchcaffe.graph.reports import check_graph, problems_of
from torchcaffe.graph.weights import (
    Match,
    checked_values,
    initial_tensor,
    match_weights,
    spelling,
    to_stored,
)
from torchcaffe.module import CaffeModule
from torchcaffe.module.loading import assembled, with_weights
from torchcaffe.module.selection import Selection
from torchcaffe.module.states import AnyWeights, State

from . import other_phases, state_files
from .check import Check, compare, describe, mismatch, random_inputs, repeatable
from .destinations import keep_trained, require_place_for_weights
from .other_phases import OtherLayers, plain
from .probing import Shapes, batch_axes, resized
from .resolving import entries, resolve_for
from .running import run

Source = AnyWeights | None


class NetOptions(TypedDict, total=False):
    """The options of `load` that choose a net."""

    outputs: str | Sequence[str] | None
    num_outputs: Mapping[str, int] | None
    input_shapes: Mapping[str, Sequence[int]] | None
    phase: Phase
    level: int
    stages: Iterable[str] | None
    allow_python: bool


@dataclass
class Weights:
    """A net's parameters, as float32 tensors on the CPU."""

    selection: Selection
    graph: Graph
    keys: Mapping[Node, str]
    tensors: dict[GraphParam, Tensor]
    others: OtherLayers = field(default_factory=dict)
    filled: Sequence[str] = ()  # the layers that had to start from their fillers

    @property
    def runnable(self) -> bool:
        return all(blob.name in self.graph.input_shapes for blob in self.graph.inputs)

    def state_dict(self) -> dict[str, Tensor]:
        places = entries(self.graph, self.keys).items()
        state = {key: self.tensors[node.params[index]] for key, (node, index) in places}
        return state | {key: t for blobs in self.others.values() for key, t in blobs.items()}

    def module(self) -> CaffeModule:
        # Statistics are copied, because a forward may update them.
        tensors = {p: t if p.spec.learned else t.clone() for p, t in self.tensors.items()}
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        return assembled(self.selection, self.graph, self.keys, tensors, like).eval()

    def write(self, path: Path) -> None:
        if path.suffix.lower() in state_files.SUFFIXES:
            state_files.write(path, self.state_dict())
            return
        stored = to_stored(self.graph, self.tensors.__getitem__)
        for node, tensors in self.others.items():
            pairs = zip(tensors.values(), node.param_specs, strict=True)
            blobs = [StoredBlob(to_array(tensor).reshape(spec.shape)) for tensor, spec in pairs]
            stored.layers.append(
                StoredLayer(node.name, dict(enumerate(blobs)), message=node.message)
            )
        write_weights(path, stored)

    def digests(self) -> dict[str, bytes]:
        return {key: hashlib.sha1(t.numpy().data).digest() for key, t in self.state_dict().items()}


def to_state_dict(
    prototxt: DefinitionLike,
    weights: Source = None,
    *,
    strict: bool = True,
    fork_options: Iterable[str] = (),
    **options: Unpack[NetOptions],
) -> dict[str, Tensor]:
    """The weights under the keys of `load(...).state_dict()`. Input shapes are not needed."""
    return read(Selection.of(prototxt, **options), weights, strict, fork_options).state_dict()


def from_state_dict(
    prototxt: DefinitionLike,
    state: Mapping[str, Any] | FilePath,
    output: FilePath,
    *,
    verify: bool = True,
    fork_options: Iterable[str] = (),
    **options: Unpack[NetOptions],
) -> Check | None:
    """Write a state_dict as a caffemodel, or as HDF5 if `output` ends in .h5 or .hdf5.

    Give the options that the model was loaded with, `outputs` among them.
    """
    require_place_for_weights(output)
    return convert_weights(prototxt, options, state, output, True, verify, fork_options)


def convert_weights(
    prototxt: DefinitionLike,
    options: NetOptions,
    source: Source,
    output: FilePath,
    strict: bool,
    verify: bool,
    fork_options: Iterable[str],
) -> Check | None:
    """The layers of every phase are kept, unless the options name a phase or outputs."""
    selection = Selection.of(prototxt, **options)
    all_phases = "phase" not in options and not selection.outputs
    inputs = [selection.source, source if isinstance(source, str | os.PathLike) else None]
    refuse_overwriting(output, inputs)
    fork_options = listed(fork_options)
    weights = read(selection, source, strict, fork_options, all_phases=all_phases)
    keep_trained(output, weights.state_dict().items(), weights.filled)
    with replacing(output) as temporary:
        weights.write(temporary)
        if not verify:
            return None
        digests, results, shapes = weights.digests(), {}, None
        if weights.runnable:
            shapes = _single_item(weights)
            results = _results(weights, shapes)
        del weights  # so that one copy is in memory at a time

        written = read(selection, temporary, True, fork_options, quiet=True, all_phases=all_phases)
        found = written.digests()
        if changed := [key for key, digest in digests.items() if digest != found.get(key)]:
            raise mismatch(output, f"{quoted(changed)} changed")
        compared = f"{len(digests)} blobs, bit for bit"
        if shapes is None:
            return Check(compared)
        got = list(_results(written, shapes).values())
        return compare(output, f"{compared}, and a run on {describe(shapes)}", results, got)


def read(
    selection: Selection,
    given: Source,
    strict: bool,
    fork_options: Iterable[str],
    *,
    quiet: bool = False,
    all_phases: bool = False,
) -> Weights:
    """Read weights of any kind for a net. Its definition is settled by them, as in `load`."""
    selection, source = with_weights(selection, given, fork_options)
    if isinstance(source, State):
        weights = _from_state(selection, source.entries, source.source, quiet)
        unused = [] if all_phases else [node.name for node in weights.others]
        weights.others = weights.others if all_phases else {}
    else:
        stored = {}
        graph, keys = selection.resolve() if source is None else resolve_for(selection, source)
        check_graph(graph, need_shapes=source is None, quiet=quiet)
        match = Match() if source is None else match_weights(graph, source)
        weights, unused = Weights(selection, graph, keys, {}), match.unused
        if source is None:
            weights.filled = [n.name for n in graph.nodes if not all(p.inline for p in n.params)]
        else:
            # Without its shapes, a layer cannot start from its fillers.
            strict = strict or any(node.guessed for node in graph.nodes)
            stored = checked_values(graph, match, source.source, strict, quiet)
            weights.filled = match.uncovered
            if all_phases:
                taken = entries(graph, keys)
                weights.others = other_phases.in_weights(selection, source, unused, taken)
                kept = {spelling(source)(node.name) for node in weights.others}
                unused = [name for name in unused if name not in kept]
        del given, source, match  # so that each stored blob is freed once it is copied
        cpu = torch.device("cpu")
        for p in graph.params:
            weights.tensors[p] = initial_tensor(p, stored.pop(p, None), torch.float32, cpu)
    if unused and not (quiet or selection.outputs):
        warn(f"{selection.source} has no layers {quoted(unused)}; their weights are left out")
    return weights


def _from_state(
    selection: Selection, state: Mapping[str, Any], source: str, quiet: bool
) -> Weights:
    graph, keys = resolve_for(selection, state)
    check_graph(graph, need_shapes=False, quiet=quiet)

    places, faults = entries(graph, keys), []
    tensors: dict[GraphParam, Tensor] = {}
    for key, (node, index) in places.items():
        param, value = node.params[index], state.get(key)
        if value is None:
            continue
        if not isinstance(value, Tensor | np.ndarray):
            faults.append(f"misshapen: {key!r} is a {type(value).__name__}, not a tensor")
        elif tuple(value.shape) != param.spec.shape:
            faults.append(
                f"misshapen: {key!r} is {show(value.shape)}, not {show(param.spec.shape)}"
            )
        elif not _same_bits(tensor := plain(value), tensors.setdefault(param, tensor)):
            faults.append(f"untied: {key!r} is shared with {param.owner.label}, but differs")
    given = {
        node.params[index] for key, (node, index) in places.items() if state.get(key) is not None
    }
    if missing := [key for key, (node, index) in places.items() if node.params[index] not in given]:
        faults.append(f"missing: {quoted(missing)}")
    others = other_phases.in_state(selection, state, [key for key in state if key not in places])
    known = {*places, *(key for blobs in others.values() for key in blobs)}
    if unexpected := [str(key) for key in state if key not in known]:
        faults.append(f"unexpected: {quoted(unexpected)}")
    if faults:
        raise WeightsError(
            f"{source} does not fit {selection.source}:\n  " + "\n  ".join(faults) + "\n"
            "Give the outputs, num_outputs and phase that the model was loaded with. If its "
            "layers were changed, write it with converters.to_caffe."
        )
    return Weights(selection, graph, keys, tensors, others)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return a is b or torch.equal(a.view(torch.int32), b.view(torch.int32))


def _single_item(weights: Weights) -> Shapes:
    """The input shapes at a batch of 1, if the net allows that."""
    graph = weights.graph
    declared = {blob.name: graph.input_shapes[blob.name] for blob in graph.inputs}
    single = resized(declared, dict.fromkeys(batch_axes(declared), 1))
    other, _ = replace(weights.selection, input_shapes=single).resolve()
    same = [p.spec.shape for p in other.params] == [p.spec.shape for p in graph.params]
    return single if same and not problems_of(other) else declared


def _results(weights: Weights, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    with repeatable():
        return run(weights.module(), random_inputs(shapes))
