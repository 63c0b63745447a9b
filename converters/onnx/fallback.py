"""Has torch's exporter write a call that our rules cannot, and puts its nodes into the graph."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.export import Dim

from torchcaffe.core.extras import require

from ..trees import tree_leaves, tree_map_only
from .graph import DTYPES, Body, Graph, Node, Slot, Unwritable
from .values import Function, Value, writing

_OLDEST = 18  # that the exporter writes by itself


class _Call(nn.Module):
    def __init__(self, run: Callable[[Sequence[Tensor]], list[Tensor]], owner: object) -> None:
        super().__init__()
        self.run, self.owner = run, owner  # so that torch knows its buffers

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.run(inputs)


def through_torch(
    graph: Graph,
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    example: Callable[[Slot], list[int]],
) -> Any:
    """`example` gives a shape that a slot may have."""
    slots = list(dict.fromkeys(x.slot for x in tree_leaves((args, kwargs)) if isinstance(x, Value)))
    results: list[Any] = []

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = dict(zip(slots, inputs, strict=True))
        given, named = tree_map_only(Value, lambda x: tensors[x.slot], (tuple(args), kwargs))
        results[:] = [function(*given, **named)]
        leaves = [leaf for leaf in tree_leaves(results) if leaf is not None]
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise Unwritable("it gives something other than tensors")
        return [leaf.clone() for leaf in leaves]

    inputs = [torch.zeros(example(slot), dtype=slot.dtype) for slot in slots]
    free = [
        {axis: Dim.AUTO if size == 1 else Dim.DYNAMIC for axis, size in _free(slot, x)}
        for slot, x in zip(slots, inputs, strict=True)
    ]
    with writing(None):
        module = _Call(run, getattr(function, "__self__", None))
        module.training = False
        program = torch.export.export(module, (inputs,), dynamic_shapes=(free,))
        part = _exported(program, graph.opset)
    made = iter(_Splicer(graph, part, slots).results())
    return tree_map_only(Tensor, lambda _: Value(next(made)), results[0])


def _free(slot: Slot, x: Tensor) -> list[tuple[int, int]]:
    return [(i, x.shape[i]) for i, dim in enumerate(slot.dims or ()) if isinstance(dim, str)]


def _exported(program: torch.export.ExportedProgram, opset: int) -> onnx.GraphProto:
    optimizer = require("onnxscript.optimizer", "onnx")
    result = torch.onnx.export(
        program,
        dynamo=True,
        opset_version=max(opset, _OLDEST),
        verbose=False,
        optimize=False,  # whose rules would take a tiny constant, such as an eps, for 0
        custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
    )
    assert result is not None
    optimizer.inline(result.model)
    optimizer.fold_constants(result.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(result.model)
    model = result.model_proto
    if (found := next(entry.version for entry in model.opset_import if not entry.domain)) != opset:
        try:
            model = onnx.version_converter.convert_version(model, opset)
        except (RuntimeError, onnx.version_converter.ConvertError):
            raise Unwritable(f"torch's exporter has it only for opset {found}") from None
    return model.graph


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """Which the exporter lacks. ONNX's TopK is stable."""
    op = getattr(require("onnxscript", "onnx"), f"opset{_OLDEST}")
    count = op.Gather(op.Shape(self), op.Constant(value_ints=[dim]))
    return op.TopK(self, count, axis=dim, largest=descending)


class _Splicer:
    def __init__(self, graph: Graph, part: onnx.GraphProto, inputs: Sequence[Slot]) -> None:
        self._graph, self._part = graph, part
        self._given = dict(zip((entry.name for entry in part.input), inputs, strict=True))
        self._symbols = {
            theirs.dim_param: ours
            for entry, slot in zip(part.input, inputs, strict=True)
            for theirs, ours in zip(entry.type.tensor_type.shape.dim, slot.dims or (), strict=True)
            if theirs.dim_param
        }

    def results(self) -> list[Slot]:
        body = self._body(self._part, self._given)
        if any(slot.dims is None or slot.dtype is None for slot in body.outputs):
            raise Unwritable("torch's exporter does not tell the shape of its result")
        self._graph.nodes += body.nodes
        return body.outputs

    def _body(self, part: onnx.GraphProto, outer: MutableMapping[str, Slot]) -> Body:
        slots, nodes = ChainMap({}, outer), []
        types = {entry.name: entry for entry in (*part.value_info, *part.input, *part.output)}
        for tensor in part.initializer:
            slots[tensor.name] = self._constant(tensor)
        if part is not self._part:
            slots.update({entry.name: self._slot(entry) for entry in part.input})
        for node in part.node:
            if node.domain:
                raise Unwritable(f"{node.op_type} is no standard operator")
            settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            if node.op_type == "Constant" and "value" in settings:
                slots[node.output[0]] = self._constant(settings["value"])
                continue
            for name, value in settings.items():
                if isinstance(value, onnx.GraphProto):
                    settings[name] = self._body(value, slots)
            inputs = [slots[name] if name else None for name in node.input]
            outputs = [self._slot(types.get(name)) for name in node.output]
            slots.update(zip(node.output, outputs, strict=True))
            nodes.append(Node(node.op_type, inputs, outputs, settings, self._graph.layer))
        outputs = [slots[entry.name] for entry in part.output]
        return Body([slots[entry.name] for entry in part.input], nodes, outputs)

    def _constant(self, tensor: onnx.TensorProto) -> Slot:
        return self._graph.constant(torch.tensor(numpy_helper.to_array(tensor)))

    def _slot(self, entry: onnx.ValueInfoProto | None) -> Slot:
        kind = (entry or onnx.ValueInfoProto()).type.tensor_type
        dims = [
            dim.dim_value
            if dim.HasField("dim_value")
            else self._symbols.get(dim.dim_param) or self._graph.new_symbol()
            for dim in kind.shape.dim
        ]
        return Slot(DTYPES.get(kind.elem_type), tuple(dims) if kind.HasField("shape") else None)
