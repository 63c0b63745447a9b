"""`to_caffe`."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map_only

from torchcaffe.devices import exact
from torchcaffe.errors import CaffeError, CaffeWarning, ConversionError, UsageError, quoted
from torchcaffe.formats import StoredWeights, write_definition, write_weights
from torchcaffe.formats.files import FilePath, refuse_overwriting, replacing
from torchcaffe.formats.schema import Message
from torchcaffe.module import CaffeModule, load
from torchcaffe.options import listed

from ..check import Check, compare, describe, repeatable
from ..running import layers_of, run
from .caffe_layers import kept_whole, unchanged_net
from .translate import Translation


def to_caffe(
    model: nn.Module,
    example_inputs: Tensor | Sequence[Any],
    prototxt: FilePath,
    weights: FilePath,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    verify: bool = True,
) -> Check | None:
    """Write a module, as it computes in eval mode, as a prototxt and weights for stock Caffe 1.0.

    The files are for the shapes of `example_inputs`. Whatever Caffe cannot express exactly is
    refused, all in one error. An unchanged model from `load` that needs a fork is written for it.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"to_caffe takes an nn.Module, not {type(model).__name__}")
    if Path(prototxt).resolve() == Path(weights).resolve():
        raise UsageError(f"{prototxt}: the definition and the weights need two files")
    sources = [file for m in model.modules() if isinstance(m, CaffeModule) for file in m._files]
    for output in (prototxt, weights):
        refuse_overwriting(output, sources)
    args = (example_inputs,) if isinstance(example_inputs, Tensor) else tuple(example_inputs)

    with _evaluating(model):
        draft = None if input_names or output_names else unchanged_net(model, _shapes(args))
        if draft is not None and isinstance(model, CaffeModule):
            (net, stored), inputs, outputs = draft, model.input_names, None
        else:
            net, stored, inputs, outputs = _translated(model, args, input_names, output_names)
        with replacing(prototxt) as new_prototxt, replacing(weights) as new_weights:
            write_definition(new_prototxt, net)
            write_weights(new_weights, stored)
            if not verify:
                return None
            files = {"prototxt": new_prototxt, "weights": new_weights}
            return _verify(model, args, files, inputs, outputs, prototxt)


def _translated(
    model: nn.Module,
    args: tuple[Any, ...],
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> tuple[Message, StoredWeights, list[str], list[str]]:
    with kept_whole(model) as caffe_layers, warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            # With no decompositions, this only rewrites in-place operations as functional ones.
            copies = tree_map_only(Tensor, torch.clone, args)
            program = torch.export.export(model, copies).run_decompositions({})
        except CaffeError:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())[:500]
            raise ConversionError(
                f"torch.export cannot trace {type(model).__name__} on these inputs: {reason}"
            ) from error
        translation = Translation(model, program, caffe_layers)

    blobs = list(translation.inputs.values())
    inputs = ["data"] if len(blobs) == 1 else list(translation.inputs)
    spec = program.call_spec.out_spec
    returned = [
        n.meta["val"] if hasattr(n, "meta") else n for n in program.graph.output_node().args[0]
    ]
    outputs = _output_names(spec.unflatten(returned[len(returned) - spec.num_leaves :]))
    if isinstance(model, CaffeModule):
        inputs, outputs = model.input_names, model.output_names
        outputs = [f"{name}_out" if name in inputs else name for name in outputs]
    inputs, outputs = (
        _chosen(input_names, inputs, "input"),
        _chosen(output_names, outputs, "output"),
    )
    if not outputs or len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise UsageError(
            f"the inputs ({quoted(inputs)}) and at least one output ({quoted(outputs)}) need "
            "different names; give input_names and output_names"
        )
    net, stored = translation.draft.finish(
        type(model).__name__,
        dict(zip(inputs, blobs, strict=True)),
        dict(zip(outputs, translation.outputs, strict=True)),
    )
    return net, stored, inputs, outputs


def _output_names(returned: Any) -> list[str]:
    """A dict's keys; otherwise names that Caffe, which sorts its outputs, keeps in order."""
    paths = [path for path, leaf in tree_flatten_with_path(returned)[0] if isinstance(leaf, Tensor)]
    if isinstance(returned, Mapping):
        return [
            "_".join(str(getattr(k, "key", getattr(k, "idx", k))) for k in path) for path in paths
        ]
    digits = len(str(len(paths) - 1))
    return ["output"] if len(paths) == 1 else [f"output{i:0{digits}}" for i in range(len(paths))]


def _chosen(given: Sequence[str] | None, default: list[str], noun: str) -> list[str]:
    names = default if given is None else listed(given)
    if len(names) != len(default):
        raise UsageError(f"{noun}_names has {len(names)} names for {len(default)} {noun}(s)")
    return names


def _verify(
    model: nn.Module,
    args: tuple[Any, ...],
    files: Mapping[str, Path],
    inputs: Sequence[str],
    outputs: Sequence[str] | None,
    shown: FilePath,
) -> Check:
    with repeatable():
        args = tree_map_only(Tensor, _random_like, args)
    given = dict(
        zip(inputs, (x.to("cpu", torch.float32, copy=True) for x in _tensors(args)), strict=True)
    )
    if outputs is None:  # an unchanged Caffe model, whose files may hold more than it returns
        assert isinstance(model, CaffeModule)
        wanted, names = model._selection.outputs, model.output_names
    else:
        wanted, names = None, list(outputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CaffeWarning)
        written = load(files["prototxt"], files["weights"], outputs=wanted, strict=True)
    with repeatable():
        got = run(written, [given[name] for name in written.input_names])
    with repeatable(), _exact_float32(args):
        want = dict(zip(names, _tensors(model(*args)), strict=True))
    compared = describe({name: x.shape for name, x in given.items()})
    return compare(shown, compared, want, [got[name] for name in names])


def _random_like(example: Tensor) -> Tensor:
    """Values in the example's range, or from -1 to 1 if it has none."""
    if not example.numel():
        return example.clone()
    low, high = float(example.min()), float(example.max())
    if not example.is_floating_point() or (low < high and example.eq(example.round()).all()):
        # Whole numbers may be labels or indices, so only their order changes.
        return example.flatten()[torch.randperm(example.numel())].view(example.shape)
    low, high = (low, high) if 0 < high - low < 1e30 else (-0.999, 1.0)
    return torch.empty(example.shape, device="cpu").uniform_(low, high).to(example)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _shapes(args: tuple[Any, ...]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in _tensors(args)]


def _exact_float32(args: tuple[Any, ...]) -> Any:
    return exact(next((x.device for x in _tensors(args)), torch.device("cpu")))


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, with fresh recurrent state. Afterwards the model is as it was."""
    modes = [(module, module.training) for module in model.modules()]
    states = [(layer, layer._state) for layer in layers_of(model)]
    statistics = [(b, b.clone()) for layer, _ in states for b in layer.buffers()]
    try:
        model.eval()
        for layer, _ in states:
            layer._state = ()
        yield
    finally:
        for module, training in modes:
            module.training = training
        for layer, state in states:
            layer._state = state
        for buffer, values in statistics:
            buffer.copy_(values)
