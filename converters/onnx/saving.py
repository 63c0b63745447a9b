"""Gives a graph Caffe's names, and turns it into ONNX's messages."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import torch
from onnx import helper

import torchcaffe

from .graph import TYPES, Body, Graph, Node, Slot, needed, schema_of, type_of

# Where an operator has its weights. Among a layer's nodes, such a one gets the layer's name.
_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), (1,)),
    **dict.fromkeys(("LSTM", "RNN", "GRU"), (1, 2)),
    "Gather": (0,),
}
_PARAMETERS = ("input", "weight", "bias", "mean", "variance")
_HALF_ERROR = 2**-10  # of a tensor's largest value: twice what float16's rounding gives


def every_node(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies():
            yield from every_node(body.nodes)


def halve_weights(graph: Graph) -> None:
    """Stores weights as float16, each behind a Cast. Those out of its range stay as they are."""
    casts = []
    for node in every_node(graph.nodes):
        for slot in (node.inputs[place] for place in _WEIGHTS.get(node.kind, ())):
            if slot and (weight := slot.constant) is not None and slot.dtype == torch.float32:
                is_table = node.kind != "Gather" or (weight.dim() == 2 and not node.attributes)
                if is_table and weight.numel() and _fits_half(weight):
                    half, slot.constant = Slot(torch.float16, slot.dims, weight.half()), None
                    to = {"to": TYPES[torch.float32]}
                    casts.append(Node("Cast", [half], [slot], to, f"{node.layer}/weight"))
    graph.nodes[:0] = casts


def _fits_half(weight: torch.Tensor) -> bool:
    return bool((weight.half() - weight).abs().max() <= _HALF_ERROR * weight.abs().max())


def stored_bytes(nodes: Sequence[Node]) -> int:
    slots = {slot for node in nodes for slot in node.reads()}
    return sum(slot.constant.nbytes for slot in slots if slot.constant is not None)


def as_model(graph: Graph, outputs: Mapping[str, Slot], name: str = "net") -> onnx.ModelProto:
    nodes, ends = needed(graph.nodes, list(outputs.values())), dict(outputs)
    made = {slot for node in nodes for slot in node.outputs}
    for key, slot in outputs.items():
        if slot not in made:  # an input, a constant or another output
            ends[key] = Slot(slot.dtype, slot.dims)
            nodes.append(Node("Identity", [slot], [ends[key]], layer=key))
        made.discard(slot)
    opsets = [helper.make_opsetid("", graph.opset)]
    model = onnx.ModelProto(
        ir_version=helper.find_min_ir_version_for(opsets),
        opset_import=opsets,
        producer_name="torchcaffe",
        producer_version=torchcaffe.__version__,
    )
    whole = Body(list(graph.inputs.values()), nodes, list(ends.values()))
    _Writer(graph.opset, nodes, {**graph.inputs, **ends}, model.graph).fill(
        model.graph, whole, name
    )
    return model


class _Names:
    """Numbers a name from its second use on."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def claim(self, wish: str) -> str:
        self._uses[wish] += 1
        return wish if self._uses[wish] == 1 else self.claim(f"{wish}_{self._uses[wish]}")

    def __contains__(self, name: str) -> bool:
        return name in self._uses


class _Writer:
    def __init__(
        self, opset: int, nodes: Sequence[Node], ends: Mapping[str, Slot], top: onnx.GraphProto
    ) -> None:
        self._opset, self._top, self._taken = opset, top, _Names()
        self._nodes = _node_names(nodes)
        self._slots = {slot: self._taken.claim(name) for name, slot in ends.items()}
        # As in Caffe, a blob's name stands for what the last layer in place has left there.
        for slot in (slot for node in reversed(nodes) for slot in node.outputs):
            if slot.blob and slot.blob not in self._taken and slot not in self._slots:
                self._slots[slot] = self._taken.claim(slot.blob)

    def fill(self, target: onnx.GraphProto, body: Body, name: str) -> None:
        target.name = name
        for slot in body.inputs:
            target.input.append(self._described(slot, f"{name}_in"))
        for node in body.nodes:
            own = self._nodes[node]
            inputs = [self._input(node, place) for place in range(len(node.inputs))]
            outputs = [self._name(slot, f"{own}_out") for slot in node.outputs]
            written = target.node.add(op_type=node.kind, name=own, input=inputs, output=outputs)
            for key, value in sorted(node.attributes.items()):
                if isinstance(value, Body):
                    attribute = written.attribute.add(name=key, type=onnx.AttributeProto.GRAPH)
                    self.fill(attribute.g, value, f"{own}/{key}")
                else:
                    written.attribute.append(helper.make_attribute(key, value))
            inner = [slot for slot in node.outputs if slot.dtype and slot not in body.outputs]
            target.value_info.extend(self._described(slot, "") for slot in inner)
        target.output.extend(self._described(slot, f"{name}_out") for slot in body.outputs)

    def _name(self, slot: Slot, wish: str) -> str:
        if slot not in self._slots:
            self._slots[slot] = name = self._taken.claim(wish)
            if (tensor := slot.constant) is not None:
                values = tensor.numpy(force=True)
                self._top.initializer.add(
                    name=name,
                    data_type=TYPES[tensor.dtype],
                    dims=tensor.shape,
                    raw_data=values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes(),
                )
        return self._slots[slot]

    def _input(self, node: Node, place: int) -> str:
        slot = node.inputs[place]
        if slot is None or slot in self._slots:
            return self._slots[slot] if slot else ""
        if node.kind in ("Conv", "ConvTranspose", "Gemm", "BatchNormalization"):
            role = _PARAMETERS[place]
        else:
            formals = schema_of(node.kind, self._opset).inputs
            role = formals[min(place, len(formals) - 1)].name
        return self._name(slot, slot.blob or f"{self._nodes[node]}/{role}")

    def _described(self, slot: Slot, wish: str) -> onnx.ValueInfoProto:
        described = helper.make_value_info(self._name(slot, wish), type_of(slot))
        for dim in described.type.tensor_type.shape.dim:
            if dim.dim_param.startswith("?"):
                dim.Clear()
        return described


def _node_names(nodes: Sequence[Node]) -> dict[Node, str]:
    """A layer's name goes to its main node. The others have their operator after it."""
    by_layer: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        by_layer[node.layer].append(node)
    taken, names = _Names(), dict[Node, Any]()
    for layer, own in by_layer.items():
        main = next((n for n in own if n.kind in _WEIGHTS and n.kind != "Gather"), own[-1])
        names[main] = taken.claim(layer or main.kind)
    for node in every_node(nodes):
        if node not in names:
            names[node] = taken.claim(f"{node.layer}/{node.kind}" if node.layer else node.kind)
    return names
