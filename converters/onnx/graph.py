"""Turns an exported program into an ONNX file with plain operators and Caffe's names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from torchcaffe.core.extras import require
from torchcaffe.core.names import claim_name
from torchcaffe.errors import ConversionError
from torchcaffe.module import CaffeModule
from torchcaffe.module.model import selection_of
from torchcaffe.runtime.net_module import source_of

from ..free_sizes import FreeSizes
from .nms import onnx_translations
from .optimizer import optimize

aten = torch.ops.aten

OPSET = 18
_SHIFTS = (aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.sub_.Tensor)
_MAX_BYTES = 2**31 - 2**20


def write(
    path: Path, program: ExportedProgram, model: CaffeModule, sizes: FreeSizes, inner: Sequence[str]
) -> None:
    """The model's last outputs, named in `inner`, become values inside the graph."""
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > _MAX_BYTES:
        raise ConversionError(f"{source_of(model)}: an ONNX file holds 2 GB; write a .pt2")
    _simplify(program)
    table = onnx_translations(getattr(require("onnxscript", "onnx"), f"opset{OPSET}"))
    result = torch.onnx.export(
        program,
        dynamo=True,
        opset_version=OPSET,
        verbose=False,
        optimize=False,
        custom_translation_table=table,
    )
    assert result is not None
    optimize(result.model)
    _name_axes(result.model.graph, model, sizes)
    _name_blobs(result.model.graph, model)
    for _ in inner:
        result.model.graph.outputs.pop()
    result.model.graph.name = selection_of(model).definition.message.name or "net"
    require("onnxscript.ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(result.model)
    require("onnx", "onnx").save(result.model_proto, str(path), format="protobuf")


def with_outputs(path: Path, names: Sequence[str]) -> bytes:
    """The file's content, with those values as further outputs."""
    model = require("onnx", "onnx").load(str(path), format="protobuf")
    for name in names:
        model.graph.output.add(name=name)
    return model.SerializeToString()


def _simplify(program: ExportedProgram) -> None:
    """Rewrites what the exporter lacks, or would get wrong."""
    for node in list(program.graph.nodes):
        if node.target == aten.sort.stable:  # which the exporter lacks; ONNX's TopK is stable
            options = (node.kwargs.get("dim", -1), node.kwargs.get("descending", False))
            node.target, node.args, node.kwargs = aten.sort.default, (node.args[0], *options), {}
        if node.target in _SHIFTS and isinstance(node.args[1], float):
            _keep_tiny_term(program.graph, node)
    program.graph_module.recompile()


def _keep_tiny_term(graph: Any, node: Any) -> None:
    """The exporter takes a scalar of up to 1e-8, such as an eps, for 0. It leaves a vector."""
    (x, term), result = node.args[:2], node.meta["val"]
    if 0 < abs(term) < 2e-8 and result.dim():
        with graph.inserting_before(node):
            like = {"dtype": result.dtype, "device": result.device}
            node.args = (x, graph.call_function(aten.full.default, ([1], term), like))
        node.args[1].meta["val"] = result.new_empty(1)


def _name_axes(graph: Any, model: CaffeModule, sizes: FreeSizes) -> None:
    """Call the free axes batch, height and width, and drop the formulas of all other sizes."""
    ir = require("onnxscript.ir", "onnx")
    symbols = {
        str(value.shape[axis]): sizes.names[name, axis]
        for name, value in zip(model.input_names, graph.inputs, strict=True)
        for axis in range(len(value.shape))
        if (name, axis) in sizes.names
    }
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape is not None:
            dims = [dim if isinstance(dim, int) else symbols.get(str(dim)) for dim in value.shape]
            value.shape = ir.Shape(dims)


def _name_blobs(graph: Any, model: CaffeModule) -> None:
    # ONNX names a value once, so an output that is also an input cannot keep its name.
    names, taken = list(model.input_names), {*model.input_names, *model.output_names}
    for name in model.output_names:
        names.append(claim_name(f"{name}_out", taken) if name in model.input_names else name)
    ends = [*graph.inputs, *graph.outputs]
    inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    wanted, is_end = set(names), set(map(id, ends))
    taken |= {value.name for value in inner}
    for value in inner:
        if id(value) not in is_end and value.name in wanted:
            value.name = claim_name(value.name, taken)
    for value, name in zip(ends, names, strict=True):
        value.name = name
