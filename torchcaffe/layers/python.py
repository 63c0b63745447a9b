"""Python layers: a user's `caffe.Layer`, which a prototxt names by module and class."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ..blob import Blob
from ..errors import ConversionError, DefinitionError, UnsupportedError, UsageError, did_you_mean
from ..fillers import Filler
from ..formats.schema import Message
from ..numpy_blob import NumpyBlob
from ..shapes import Shape
from .base import MANY, Context, Layer, Param
from .function import LayerFunction
from .registry import find_layer_type, find_variant
from .tracing import is_exporting


class BlobVec(list[NumpyBlob]):
    def add_blob(self, *sizes: SupportsIndex) -> None:
        """In `setup`, add a parameter of that shape."""
        self.append(NumpyBlob(Blob(*sizes)))


class UserLayer:
    """pycaffe's Layer. A subclass has `setup(bottom, top)`, `reshape(bottom, top)`,
    `forward(bottom, top)` and `backward(top, propagate_down, bottom)`.
    """

    type = "Python"
    blobs: BlobVec
    param_str: str
    phase: int

    def __init__(self, param: Message = None) -> None:
        self.blobs = BlobVec()

    def setup(self, bottom: Sequence[NumpyBlob], top: Sequence[NumpyBlob]) -> None:
        pass

    def reshape(self, bottom: Sequence[NumpyBlob], top: Sequence[NumpyBlob]) -> None:
        pass


@dataclass(frozen=True)
class _AsSetUp(Filler):
    """Whatever the user's `setup` wrote into a parameter."""

    values: Tensor | None = field(default=None, compare=False)

    def fill(self, tensor: Tensor) -> Tensor:
        return tensor if self.values is None else tensor.copy_(self.values)


class PythonLayer(Layer):
    """Holds the user's object as `instance`, and the blobs that it sees.

    A Net points those at its own. For autograd, values are copied in and out.
    """

    type = "Python"
    function = LayerFunction
    bottom_count = top_count = (0, MANY)
    reads_inputs = reads_tops = reads_own_overwrite = shapes_depend_on_values = True

    def __init__(self, spec: Message) -> None:
        settings = spec.python_param
        self.module, self.layer = settings.module, settings.layer
        self.instance = _find_class(self.module, self.layer)(spec)
        self.instance.blobs = BlobVec()
        self.instance.param_str, self.instance.phase = settings.param_str, spec.phase
        self.bottoms = [NumpyBlob(Blob(0)) for _ in spec.bottom]
        self.tops = [
            self.bottoms[index] if name in spec.bottom[index : index + 1] else NumpyBlob(Blob(0))
            for index, name in enumerate(spec.top)
        ]
        self._forwards = 0

    def setup(self, *bottoms: Shape) -> list[Param]:
        for blob, shape in zip(self.bottoms, bottoms, strict=True):
            blob.reshape(*shape)
        self.instance.setup(self.bottoms, self.tops)
        self.instance.reshape(self.bottoms, self.tops)
        return [
            Param(f"blob{index}", blob._blob.shape, _AsSetUp(values=blob._blob.data))
            for index, blob in enumerate(self.instance.blobs)
        ]

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        """The latest shapes. The user's `reshape` may read values, so forward calls it."""
        return [top._blob.shape for top in self.tops]

    def forward(self, ctx: Context, *inputs: Tensor) -> Sequence[Tensor]:
        if is_exporting():
            raise ConversionError("Python code cannot be exported; stop before it with outputs=")
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(ctx, inputs)

    def _run(self, ctx: Context, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self.instance.phase = int(not ctx.training)
        for blob, values in zip(self._inputs, inputs, strict=True):
            blob.reshape(*values.shape)
            blob._blob.data = values
        self.instance.reshape(self.bottoms, self.tops)
        self.instance.forward(self.bottoms, self.tops)
        # A layer may keep statistics in its parameters.
        for blob, values in zip(self.instance.blobs, inputs[len(self.bottoms) :], strict=True):
            if not torch.equal(blob._blob.data, values.to(blob._blob.data)):
                values.data.copy_(blob._blob.data)
        self._forwards += 1
        ctx.save(torch.tensor(self._forwards, device="cpu"))
        like = inputs[0] if inputs else torch.empty(0)
        return [top._blob.data.to(like, copy=True) for top in self.tops]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Sequence[Tensor]:
        if int(ctx.saved[0]) != self._forwards:
            raise UsageError(
                f"the Python layer {self.module}.{self.layer} remembers only its latest forward; "
                "call backward before the next one"
            )
        for blob, values in zip([*self._inputs, *self.tops], [*ctx.inputs, *ctx.tops], strict=True):
            blob._blob.data = values
            blob._blob.diff.zero_()
        for top, diff in zip(self.tops, top_diffs, strict=True):
            top._blob.diff = diff
        self.instance.backward(self.tops, list(ctx.needs[: len(self.bottoms)]), self.bottoms)
        pairs = zip(self._inputs, ctx.inputs, strict=True)
        return [blob._blob.diff.to(like, copy=True) for blob, like in pairs]

    @property
    def _inputs(self) -> list[NumpyBlob]:
        return [*self.bottoms, *self.instance.blobs]


def python_layer(spec: Message, allowed: bool, replaced: Collection[str]) -> Layer | None:
    """The layer, if it is a Python one that no registered type or set of inputs stands in for."""
    if spec.type != "Python" or find_layer_type("Python") or find_variant(spec):
        return None
    if not spec.bottom and spec.top and all(top in replaced for top in spec.top):
        return None
    if not allowed:
        raise UnsupportedError(refusal(spec))
    return PythonLayer(spec)


def refusal(spec: Message) -> str:
    return (
        f"it would import and run the Python module {spec.python_param.module!r}; if you trust "
        "that, pass allow_python=True, or --allow-python"
    )


def _find_class(module: str, name: str) -> Any:
    if not (module and name) or module.startswith("."):
        raise DefinitionError("give python_param a module and a layer")
    try:
        found = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks something itself
        raise DefinitionError(
            f"there is no module {module!r}; put its folder on PYTHONPATH"
        ) from None
    if not hasattr(found, name):
        raise DefinitionError(f"module {module!r} has no {name!r}{did_you_mean(name, dir(found))}")
    return getattr(found, name)
