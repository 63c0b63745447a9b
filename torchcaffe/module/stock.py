"""The module that `to_torch` returns: children of stock types, and a `forward` written out."""

import hashlib
import linecache
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.shapes import Shape
from ..errors import FormatError
from ..formats import parse_definition
from .selection import Selection
from .wiring import Statement, Wiring

FORMAT = 1

_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


class Trace(NamedTuple):
    """What became of one layer of the loaded model."""

    name: str  # Caffe's
    bottoms: tuple[int, ...]
    tops: tuple[int, ...]
    children: Mapping[str, str | None]  # how each was constructed, where that can be said
    holders: tuple[str, ...] = ()  # the children that hold its parameters
    joined_to: str | None = None  # for a Scale, the key of the BatchNorm that took it in
    unheld: tuple[Tensor, ...] = ()  # its parameters, if no child has a place for them


class Origin(NamedTuple):
    prototxt: str
    source: str
    options: Mapping[str, Any]  # of the Selection
    files: tuple[str, ...]
    layers: Mapping[str, Trace]  # by their keys in the loaded model


class StockModule(nn.Module):
    """A Caffe net in PyTorch's own types. Its children have their layers' names.

    It returns its one output as a tensor, or several as a dict by blob name.
    """

    __jit_ignored_attributes__ = ("_wiring", "_origin", "input_shapes", "loss_weights")

    input_shapes: dict[str, Shape]
    loss_weights: dict[str, float]
    input_names: list[str]
    output_names: list[str]
    _wiring: Wiring
    _origin: Origin

    def __reduce__(self) -> tuple[Any, ...]:
        """Users store this record: add fields, but change none."""
        wiring, origin = self._wiring, self._origin
        record = {
            "format": FORMAT,
            "class": type(self).__name__,
            "wiring": {**wiring._asdict(), "statements": list(map(tuple, wiring.statements))},
            "origin": {
                **origin._asdict(),
                "layers": {key: trace._asdict() for key, trace in origin.layers.items()},
            },
        }
        state = {n: v for n, v in self.__getstate__().items() if n not in ("_wiring", "_origin")}
        return restore_stock, (record,), state


def stock_module(name: str, wiring: Wiring, origin: Origin) -> StockModule:
    """One without children yet."""
    model: StockModule = _class_for(name, wiring.method())()
    vars(model).update(_wiring=wiring, _origin=origin)
    return model


def restore_stock(record: Mapping[str, Any]) -> StockModule:
    """What a pickle of `to_torch`'s result calls. It runs the code of the record's `forward`."""
    if record["format"] > FORMAT:
        raise FormatError("this module was pickled by a later torchcaffe; install that one")
    wiring, origin = dict(record["wiring"]), dict(record["origin"])
    wiring["statements"] = tuple(Statement(*line) for line in wiring["statements"])
    origin["layers"] = {key: Trace(**trace) for key, trace in origin["layers"].items()}
    return stock_module(record["class"], Wiring(**wiring), Origin(**origin))


def wiring_of(model: StockModule) -> Wiring:
    return model._wiring  # noqa: SLF001


def origin_of(model: StockModule) -> Origin:
    return model._origin  # noqa: SLF001


def selection_of_stock(model: StockModule) -> Selection:
    origin = origin_of(model)
    return Selection(parse_definition(origin.prototxt, origin.source), **origin.options)


def _class_for(name: str, method: Sequence[str]) -> Any:
    text = "\n".join([f"class {name}(StockModule):", *method, ""])
    if (known := _classes.get(text)) is not None:
        return known
    # TorchScript and tracebacks look the text up there.
    file = f"<to_torch {name} {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope = {"__name__": __name__, "torch": torch, "F": F, "Tensor": Tensor}
    made: dict[str, Any] = {"StockModule": StockModule}
    exec(compile(text, file, "exec"), scope, made)
    return _classes.setdefault(text, made[name])
