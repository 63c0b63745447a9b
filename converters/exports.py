"""A loaded Caffe model to ONNX and to .pt2, through torch.export."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from torchcaffe.core.extras import require
from torchcaffe.errors import CaffeError, ConversionError, UsageError, quoted
from torchcaffe.formats.files import FilePath, refuse_overwriting, replacing
from torchcaffe.module import CaffeModule
from torchcaffe.module.model import files_of
from torchcaffe.runtime.net_module import source_of

from . import detections
from .check import Check, compare, describe, random_inputs, repeatable, worst
from .destinations import keep_trained
from .free_sizes import FreeSizes, choose_sizes
from .onnx import graph as onnx_graph
from .running import discrete_outputs, layers_of, run, traceable_keys, working_copy
from .trees import tree_leaves

_CHATTY = ("torch.onnx", "torch.fx.experimental.symbolic_shapes", "onnxscript", "onnx_ir")

Runner = Callable[[list[Tensor]], Sequence[Any]]


def to_onnx(
    model: CaffeModule,
    output: FilePath,
    *,
    free_size: bool = False,
    nms: bool = True,
    zero_state: bool = False,
    verify: bool = True,
) -> Check | None:
    """Write a model from `load` as ONNX. The batch is free; with `free_size`, so is the size.

    Without `nms`, a DetectionOutput gives its decoded boxes and its scores. An LSTM or RNN that
    keeps its state between calls is refused, unless `zero_state` lets each call start anew.
    """
    require("onnxscript", "onnx")
    runtime = require("onnxruntime", "onnx") if verify else None
    model = _copy(model, output, zero_state)
    for layer in layers_of(model):  # runtimes fuse only a bare Relu and MaxPool
        layer.assumes_finite = True
    inner = detections.open_detections(model, nms, to_onnx=True)
    sizes, program = _export(model, free_size)
    with replacing(output) as temporary:
        with _explaining(model, "ONNX"):
            onnx_graph.write(temporary, program, model, sizes, inner)
        if runtime is None:
            return None
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # errors reach us as exceptions
        with _explaining(model, "ONNX"):
            written = onnx_graph.with_outputs(temporary, inner) if inner else str(temporary)
            session = runtime.InferenceSession(written, options, ["CPUExecutionProvider"])
        used = {value.name for value in session.get_inputs()}

        def runner(inputs: list[Tensor]) -> Sequence[Any]:
            named = zip(model.input_names, inputs, strict=True)
            return session.run(None, {name: x.numpy() for name, x in named if name in used})

        return _verify(model, output, sizes, runner)


def to_pt2(
    model: CaffeModule,
    output: FilePath,
    *,
    free_size: bool = False,
    nms: bool = True,
    zero_state: bool = False,
    verify: bool = True,
) -> Check | None:
    """Write a model from `load` for `torch.export.load`. The options are as in `to_onnx`."""
    model = _copy(model, output, zero_state)
    detections.open_detections(model, nms, to_onnx=False)
    sizes, program = _export(model, free_size)
    program.example_inputs = None
    with replacing(output) as temporary:
        # Through memory, as torch's writer aborts the process on a full disk.
        with _explaining(model, ".pt2"):
            torch.export.save(program, archive := BytesIO())
        temporary.write_bytes(archive.getbuffer())
        del archive
        if not verify:
            return None
        with _explaining(model, ".pt2"), temporary.open("rb") as file:
            loaded = torch.export.load(file).module()
        return _verify(model, output, sizes, lambda inputs: tree_leaves(loaded(*inputs)))


def _copy(model: CaffeModule, output: FilePath, zero_state: bool) -> CaffeModule:
    if not isinstance(model, CaffeModule):
        raise UsageError("give a model from torchcaffe.load; torch exports other modules itself")
    refuse_overwriting(output, files_of(model))
    stateful = [layer.name for layer in layers_of(model) if layer.layer.carries_state]
    if stateful and not zero_state:
        raise ConversionError(
            f"{source_of(model)}: an export cannot keep the state of {quoted(stateful)} "
            "from one call to the next. Set expose_hidden, and pass the state in and out yourself; "
            "or, if every call starts a sequence, export with zero_state=True or --zero-state"
        )
    keep_trained(output, model.state_dict().items())
    model = working_copy(model)
    for layer in layers_of(model):
        layer.starts_anew = True
    return model


def _export(model: CaffeModule, free_size: bool) -> tuple[FreeSizes, ExportedProgram]:
    sizes = choose_sizes(model, free_size)
    free = [
        {axis: Dim.DYNAMIC for axis in range(len(shape)) if (name, axis) in sizes.names}
        for name, shape in sizes.traced.items()
    ]
    inputs = tuple(
        torch.empty(shape, dtype=torch.float32, device="cpu") for shape in sizes.traced.values()
    )
    target = "a graph with these sizes free"
    with _explaining(model, target), traceable_keys(model), repeatable():
        program = torch.export.export(model, inputs, dynamic_shapes=tuple(free) or None)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    return sizes, program


def _verify(model: CaffeModule, output: FilePath, sizes: FreeSizes, runner: Runner) -> Check:
    checks, discrete = [], discrete_outputs(model)
    for shapes in sizes.checked:
        inputs = random_inputs(shapes)
        with repeatable(), _explaining(model, f"a graph that runs on {describe(shapes)}"):
            got = runner(inputs)
        detections.replay(model, dict(zip(model.output_names, got, strict=True)))
        with repeatable():
            want = run(model, inputs)
        checks.append(compare(output, describe(shapes), want, got, discrete))
    return worst(checks)


@contextmanager
def _explaining(model: CaffeModule, target: str) -> Iterator[None]:
    """Turns the failures of exporters and runtimes into ours, and hides their chatter."""
    loggers = [logging.getLogger(name) for name in _CHATTY]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (CaffeError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = " ".join(str(cause).split())[:500]
        raise ConversionError(
            f"{source_of(model)}: this net could not be written as {target}: {reason}"
        ) from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
