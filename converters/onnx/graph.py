"""An ONNX graph while it is being written. Nothing in it has its final name yet."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

Dim = int | str  # a size, or the symbol of a free one

TYPES: dict[torch.dtype, int] = {
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
    torch.float16: TensorProto.FLOAT16,
    torch.int64: TensorProto.INT64,
    torch.int32: TensorProto.INT32,
    torch.int16: TensorProto.INT16,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
    torch.bool: TensorProto.BOOL,
}
DTYPES = {number: dtype for dtype, number in TYPES.items()}
_MOST_SETTINGS = 16  # a longer constant is data, which says nothing about shapes


class Unwritable(Exception):
    """No rule gives this an exact ONNX form."""


@dataclass(eq=False)
class Slot:
    """What flows along an edge. Inside a part from torch's exporter, its type may be unknown."""

    dtype: torch.dtype | None
    dims: tuple[Dim, ...] | None
    constant: Tensor | None = None
    blob: str | None = None
    symbol: str | None = None  # of the free size that it holds


@dataclass(eq=False)
class Node:
    kind: str
    inputs: list[Slot | None]
    outputs: list[Slot]
    attributes: dict[str, Any] = field(default_factory=dict)
    layer: str = ""

    def bodies(self) -> list["Body"]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    def reads(self) -> Iterator[Slot]:
        """Also what its bodies read."""
        yield from filter(None, self.inputs)
        for body in self.bodies():
            yield from (slot for node in body.nodes for slot in node.reads())
            yield from body.outputs


class Body(NamedTuple):
    """A branch or a loop's step."""

    inputs: list[Slot]
    nodes: list[Node]
    outputs: list[Slot]


class Graph:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.inputs: dict[str, Slot] = {}
        self.nodes: list[Node] = []
        self.layer = ""  # what new nodes are named after
        self.sizes: dict[str, Slot] = {}  # by symbol
        self.probes: dict[str, Slot] = {}  # inner values that the check compares
        self._constants: dict[int, Slot] = {}
        self._numbers = count()

    def new_symbol(self) -> str:
        return f"?{next(self._numbers)}"

    def constant(self, tensor: Tensor) -> Slot:
        """Layers that share a parameter share its slot."""
        slot = Slot(tensor.dtype, tuple(tensor.shape), tensor)
        if not isinstance(tensor, torch.nn.Parameter):
            slot.constant = tensor.clone()  # its maker may yet write into it
            return slot
        return self._constants.setdefault(id(tensor), slot)

    def add(
        self,
        kind: str,
        inputs: Sequence[Slot | None],
        attributes: Mapping[str, Any],
        results: int = 1,
        dims: Sequence[Dim] | None = None,
    ) -> list[Slot]:
        """ONNX infers the results' types, and their shapes unless `dims` gives them."""
        schema = schema_of(kind, self.opset)
        given, settings = list(inputs), dict(attributes)
        # Newer opsets take `axes` and `split` as inputs.
        for name in [name for name in settings if name not in schema.attributes]:
            places = [formal.name for formal in schema.inputs]
            if name not in places:
                raise Unwritable(f"in opset {self.opset}, {kind} has no {name}")
            given += [None] * (places.index(name) - len(given))
            given.append(self.constant(torch.tensor(settings.pop(name), device="cpu")))
        while given and given[-1] is None:
            given.pop()
        outputs = [
            Slot(DTYPES[found.tensor_type.elem_type], self._dims(found, dims, kind))
            for found in self._infer(schema, given, settings, results)
        ]
        self.nodes.append(Node(kind, given, outputs, settings, self.layer))
        return outputs

    @contextmanager
    def body(self, *inputs: Slot) -> Iterator[Body]:
        """New nodes go into it. The caller adds its outputs."""
        outer = self.nodes, self.sizes
        self.nodes, self.sizes = [], dict(self.sizes)
        try:
            yield Body(list(inputs), self.nodes, [])
        finally:
            self.nodes, self.sizes = outer

    @contextmanager
    def naming(self, layer: str) -> Iterator[None]:
        outer, self.layer = self.layer, layer
        try:
            yield
        finally:
            self.layer = outer

    def _infer(
        self, schema: Any, inputs: Sequence[Slot | None], attributes: dict[str, Any], results: int
    ) -> list[onnx.TypeProto]:
        named = {f"x{index}": slot for index, slot in enumerate(inputs) if slot}
        names = [f"x{index}" if slot else "" for index, slot in enumerate(inputs)]
        outputs = [f"y{index}" for index in range(results)]
        values = {
            name: numpy_helper.from_array(slot.constant.numpy(force=True))
            for name, slot in named.items()
            if slot.constant is not None and slot.constant.numel() <= _MOST_SETTINGS
        }
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema,
                helper.make_node(schema.name, names, outputs, **attributes),
                {name: type_of(slot) for name, slot in named.items()},
                values,
                opset_imports=[helper.make_opsetid("", self.opset)],
            )
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise Unwritable(f"{schema.name} of opset {self.opset}: {error}") from None
        return [found[name] for name in outputs]

    def _dims(self, found: Any, dims: Sequence[Dim] | None, kind: str) -> tuple[Dim, ...]:
        if dims is not None:
            return tuple(dims)
        if not found.tensor_type.HasField("shape"):
            raise Unwritable(f"the rank of a {kind} is unknown")
        return tuple(
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or self.new_symbol()
            for dim in found.tensor_type.shape.dim
        )


@cache
def schema_of(kind: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(kind, opset)
    except onnx.defs.SchemaError:
        raise Unwritable(f"opset {opset} has no {kind}") from None


def type_of(slot: Slot) -> onnx.TypeProto:
    if slot.dtype is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(TYPES[slot.dtype], slot.dims)


def needed(nodes: Sequence[Node], outputs: Sequence[Slot]) -> list[Node]:
    """Those of the nodes that the outputs depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            for body in node.bodies():
                body.nodes[:] = needed(body.nodes, body.outputs)
            wanted.update(node.reads())
            kept.append(node)
    return kept[::-1]
