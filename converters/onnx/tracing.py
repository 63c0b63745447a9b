"""Runs a module on Values. Each call that our rules cannot write goes to torch's exporter."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache, partial
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchcaffe.errors import CaffeError, ConversionError
from torchcaffe.layers.forms import Branches, ForEach, Form
from torchcaffe.module.stock import StockModule, origin_of, wiring_of
from torchcaffe.runtime.unit import Unit

from ..check import brief_reason
from ..trees import tree_leaves
from . import arithmetic, indexing, layers, nms, pictures, pooling, recurrent, shaping  # noqa: F401
from .fallback import through_torch
from .graph import Graph, Slot, Unwritable
from .saving import as_model
from .sessions import Session
from .values import MODULE_RULES, Function, Value, is_writing, op, rescuing, writing


class Tracer:
    """It takes over the forwards of a working copy's modules."""

    def __init__(self, graph: Graph, examples: Mapping[str, Tensor], source: str) -> None:
        self._graph, self._examples, self._source = graph, examples, source
        self._sizes = {
            dim: size
            for name, slot in graph.inputs.items()
            for dim, size in zip(slot.dims or (), examples[name].shape, strict=True)
        }

    def run(self, model: nn.Module) -> Any:
        nets = [module for module in model.modules() if isinstance(module, StockModule)]
        inside = {module for net in nets for module in net.modules()}
        for path, module in model.named_modules():
            name = None if module in inside else path
            vars(module)["forward"] = partial(self._call, module, module.forward, name)
        with writing(self._graph):
            return model(*map(Value, self._graph.inputs.values()))

    def _call(
        self, module: nn.Module, forward: Function, name: str | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not is_writing():  # torch's exporter has it
            return forward(*args, **kwargs)
        is_own = getattr(forward, "__func__", None) is type(module).forward
        if isinstance(module, StockModule) and is_own:
            with rescuing(None):
                return self._walk(module, inspect.signature(forward).bind(*args, **kwargs).args)
        write = forward
        if isinstance(module, Unit) and is_own:
            write = partial(self._as_stock, module)
        elif is_own and type(module) in MODULE_RULES and _values((args, kwargs)):
            write = partial(MODULE_RULES[type(module)], module)
        # Around a net, torch's exporter gets single functions, so that the net stays ours.
        holds_net = name is not None and any(isinstance(m, StockModule) for m in module.modules())
        with (
            self._graph.naming(self._graph.layer if name is None else name),
            rescuing(self._attempt_function if holds_net else None),
        ):
            return self._attempt(write, forward, args, kwargs)

    def _walk(self, net: StockModule, inputs: Sequence[Any]) -> Any:
        wiring, traces = wiring_of(net), origin_of(net).layers
        values = dict(zip(wiring.inputs, inputs, strict=True))
        for expression, reads, makes, key in wiring.statements:
            line = partial(_evaluate, _compiled(expression), net)
            with self._graph.naming(traces[key].name if key in traces else key):
                result = self._attempt(line, line, [values[value] for value in reads], {})
            for value, made in zip(makes, result if len(makes) > 1 else [result], strict=True):
                values[value] = made
                if isinstance(made, Value) and not made.slot.blob:
                    made.slot.blob = wiring.blobs.get(value)
        outputs = tuple(values[value] for value in wiring.outputs)
        if wiring.keys is not None:
            return dict(zip(wiring.keys, outputs, strict=True))
        return outputs[0] if len(outputs) == 1 else outputs

    def _as_stock(self, unit: Unit, *bottoms: Any) -> Any:
        """For a layer that was kept for its hooks, which may just have changed its weights."""
        layer = unit.layer
        is_plain = type(unit).forward is Unit.forward and not (unit.mode() or layer.carries_state)
        if not is_plain or (layer.normalises_batches and unit.affine() is None):
            raise Unwritable("it has a state, or acts as in TRAIN")
        with torch.random.fork_rng(devices=[]):  # constructors draw weights
            form = layer.as_torch(unit.site.bottom_shapes, *unit.tensors())
        if form is None:
            raise Unwritable("it has no stock form")
        tops = self._through(form, list(bottoms))
        tops = _listed(tops[0]) if len(tops) == 1 else tops
        return tops[0] if len(tops) == 1 else tuple(tops)

    def _through(self, form: Form, values: list[Any]) -> list[Any]:
        if isinstance(form, nn.Module):
            return [self._call(form.eval(), form.forward, None, *values)]
        if isinstance(form, ForEach):
            return [top for value in values for top in self._through(form.form, [value])]
        if isinstance(form, Branches):
            return [top for branch in form.forms for top in self._through(branch, values)]
        if callable(form):
            return _listed(form(*values))
        for part in form:
            values = self._through(part, values)
        return values

    def _attempt(
        self, write: Function, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        try:
            return self._attempt_function(write, function, args, kwargs)
        except (_HasSizes, _Named):
            raise
        except Exception as error:
            layer = f"layer {self._graph.layer!r}" if self._graph.layer else "this module"
            if isinstance(error, CaffeError) and str(error).startswith(self._source):
                raise _Named(str(error)) from None
            raise _Named(
                f"{self._source}: {layer} could not be written as ONNX: {brief_reason(error)}"
            ) from error

    def _attempt_function(
        self, write: Function, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """The nodes of a failed attempt stay behind, unread, and are left out of the file."""
        given = _values((args, kwargs))
        slots, generator = [value.slot for value in given], torch.get_rng_state()
        try:
            result = write(*args, **kwargs)
            if torch.equal(generator, torch.get_rng_state()):  # or a draw would be frozen
                return result
        except CaffeError:
            raise
        except Exception:  # whatever a forward does with something that is no tensor
            pass
        torch.set_rng_state(generator)
        for value, slot in zip(given, slots, strict=True):
            value.slot = slot
        if any(value.is_number for value in given):
            raise _HasSizes("torch's exporter takes no free size as an argument")
        with rescuing(None):
            return through_torch(self._graph, function, args, kwargs, self._example)

    def _example(self, slot: Slot) -> list[int]:
        dims = slot.dims or ()
        if any(isinstance(dim, str) and dim not in self._sizes for dim in dims):
            so_far = as_model(self._graph, {"?": op("Shape", Value(slot)).slot})
            (sizes,) = Session(so_far.SerializeToString()).run(self._examples).values()
            self._sizes.update(zip(dims, sizes.tolist(), strict=True))
        return [dim if isinstance(dim, int) else self._sizes[dim] for dim in dims]


class _HasSizes(Unwritable):
    """The caller has to go to torch's exporter as a whole."""


class _Named(ConversionError):
    """It names its layer already."""


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _values(tree: object) -> list[Value]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Value)]


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<to_torch>", "eval")


def _evaluate(code: CodeType, net: StockModule, *values: Any) -> Any:
    """A statement of the net's forward. `to_torch` wrote it, with no text from the prototxt."""
    scope = {f"_{index}": value for index, value in enumerate(values)}
    return eval(code, {"self": net, "torch": torch, "F": F, **scope})
