"""Gives a program Caffe's numbers where an in-place layer changes what other layers see."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..core.shapes import Shape
from ..errors import quoted
from ..graph import GraphBlob, Node
from ..layers import Context, Layer
from ..layers.forms import Form
from ..layers.function import reads
from .program import Overwrite
from .site import Site
from .unit import Flaw, NetState, Unit


@dataclass
class _Writes:
    """Who has written in place into one memory, in order."""

    writers: list[tuple[str, Layer]] = field(default_factory=list)
    sign_changers: list[tuple[str, Layer]] = field(default_factory=list)
    last: tuple[GraphBlob, int] | None = None  # the blob, and its value
    is_split: bool = False


class LateReads:
    """Finds the layers whose backward reads a blob after a later layer has overwritten it."""

    def __init__(self) -> None:
        self._writes: dict[GraphBlob, _Writes] = defaultdict(_Writes)
        self._reads: dict[Node, list[tuple[int, GraphBlob, bool, int, int]]] = {}

    def add(self, node: Node, key: str, tops: Sequence[int]) -> None:
        """Take each layer in order, with the values of its tops."""
        layer, in_place = node.layer, node.in_place
        if layer.shares_data and len(node.tops) > 1:
            self._writes[node.tops[0].memory].is_split = True
        copied = () if layer.reads_own_overwrite else in_place
        inputs = [None if index in copied else blob for index, blob in enumerate(node.bottoms)]
        blobs = reads(layer, inputs + [None] * len(node.params), node.tops)
        written = {node.tops[index]: tops[index] for index in in_place}
        for blob, value in written.items():
            writes = self._writes[blob.memory]
            writes.writers.append((key, layer))
            writes.sign_changers += [] if layer.keeps_signs() else [(key, layer)]
            writes.last = blob, value
        for position, blob in enumerate(blobs):
            if blob is not None:
                writes = self._writes[blob.memory]
                # Its own write counts if it went through another view.
                own = blob not in written and any(b.memory is blob.memory for b in written)
                signs_only = layer.reads_signs() and position == 0 and blob in written
                starts = len(writes.writers) - own, len(writes.sign_changers)
                self._reads.setdefault(node, []).append((position, blob, signs_only, *starts))

    def found(self) -> Iterator[tuple[Node, Overwrite]]:
        for node, entries in self._reads.items():
            keys, late, finals = [], [], []
            for position, blob, signs_only, start, changers_start in entries:
                writes = self._writes[blob.memory]
                # As with ReLU and then Dropout: a value that lost its sign has no gradient either.
                if signs_only and not writes.is_split:
                    writers = _until_certain(writes.sign_changers, changers_start)
                else:
                    writers = _until_certain(writes.writers, start)
                if writers and writes.last:
                    keys += writers
                    late.append(position)
                    finals.append(writes.last[1])
            if late:
                yield node, Overwrite(tuple(dict.fromkeys(keys)), tuple(late), tuple(finals))


def _until_certain(writers: Sequence[tuple[str, Layer]], start: int) -> list[str]:
    """The keys from `start` on, up to the first layer that changes values in every mode."""
    keys = []
    for index in range(start, len(writers)):
        key, layer = writers[index]
        keys.append(key)
        if not (layer.passes_through(False) or layer.passes_through(True)):
            break
    return keys


def flaw_of(overwrite: Overwrite, children: Mapping[str, nn.Module | None]) -> Flaw | None:
    """What the overwriting does to the gradient, given those layers as they are now."""
    names = []
    for key in overwrite.writers:
        writer = children[key]
        if isinstance(writer, Unit):
            names += [] if writer.layer.passes_through(writer.mode()) else [writer.name]
        elif not overwrite.late:  # to a backward, a module of the user's overwrites nothing
            names.append(key)
    if not names:
        return None
    if overwrite.late:
        text = f"its backward reads a blob that {quoted(names)} has overwritten in place"
        return Flaw(text, overwrite.late)
    return Flaw(f"{quoted(names)} overwrites it in place, yet its gradient skips that layer")


class _OverwrittenView(Layer):
    """A blob after a write through another view of its memory: new values, but its own diff."""

    makes_new_top = takes_any_layout = only_moves_values = True
    mixed_precision = "any"

    def forward(self, ctx: Context, old: Tensor, written: Tensor) -> Tensor:
        return written.reshape(old.shape).clone()

    def as_torch(self, bottoms: Sequence[Shape]) -> Form:
        return lambda old, written: written.reshape(old.shape)

    def backward(self, ctx: Context, g: Tensor) -> Tensor:
        return g


def overwritten_view(blob: str, source: str, net_state: NetState) -> Unit:
    site = Site(blob, "Overwritten", f"{source}: blob {blob!r}", 2, 1)
    unit = Unit(_OverwrittenView(None), site, ())
    unit.net_state = net_state
    return unit


def deliver(outputs: list[Tensor], probes: list[Tensor], finals: list[Tensor]) -> list[Tensor]:
    """The outputs, tied to the probes so that backward hands each its blob's final value."""
    values = [final.detach().reshape(p.shape) for p, final in zip(probes, finals, strict=True)]
    # A batched tensor does not tell whether it has a gradient, and then no probe does.
    is_known = any(probe.requires_grad for probe in probes)
    tied = [index for index, y in enumerate(outputs) if y.requires_grad or not is_known]
    if not tied:
        return outputs
    results = _Deliver.apply(
        len(tied), *[outputs[i].view_as(outputs[i]) for i in tied], *probes, *values
    )
    outputs = list(outputs)
    for index, result in zip(tied, results, strict=True):
        outputs[index] = result
    return outputs


class _Deliver(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(output_count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.clone() for output in tensors[:output_count])

    @staticmethod
    def setup_context(tape: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        probe_count = (len(inputs) - 1 - len(output)) // 2
        tape.save_for_backward(*inputs[-probe_count:])
        if not torch.compiler.is_compiling():
            tape.set_materialize_grads(False)

    @staticmethod
    def backward(tape: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        finals = tape.saved_tensors
        return (None, *grads, *finals, *[None] * len(finals))
