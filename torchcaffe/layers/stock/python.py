"""Python layers: a user's `caffe.Layer`, which a prototxt names by module and class."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from ...core.blob import Blob
from ...core.fillers import Filler
from ...core.numpy_blob import NumpyBlob
from ...core.shapes import Shape
from ...errors import ConversionError, DefinitionError, UnsupportedError, UsageError, did_you_mean
from ...formats.schema import Message
from ...kernels.modes import is_exporting
from ..base import MANY, Layer, Param
from ..context import Context
from ..registry import find_layer_type, find_variant
from .user_layer import BlobVec, FixedBlobVec, LayerPhase, UserLayer


@dataclass(frozen=True)
class _AsSetUp(Filler):
    """Whatever the user's `setup` wrote into a parameter."""

    type: str = "python"
    values: Tensor | None = field(default=None, compare=False)

    def check(self, shape: Shape) -> None:
        pass

    def fill(self, tensor: Tensor) -> Tensor:
        return tensor if self.values is None else tensor.copy_(self.values)


class PythonLayer(Layer):
    """Holds the user's object as `instance`, and the blobs that it sees.

    In a Net those are the net's own. For autograd, values are copied in and out.
    """

    type = "Python"
    is_opaque = True
    bottom_count = top_count = (0, MANY)
    reads_inputs = reads_tops = reads_own_overwrite = shapes_depend_on_values = True

    def __init__(self, spec: Message) -> None:
        settings = spec.python_param
        self.module, self.layer = settings.module, settings.layer
        self.instance = _find_class(self.module, self.layer)(spec)
        self.instance.param_str = self.instance.param_str_ = settings.param_str
        self.instance.phase = LayerPhase(spec.phase)
        self._forwards = 0

    def connect(
        self, bottoms: list[Blob], tops: list[Blob], dtype: torch.dtype, device: torch.device
    ) -> None:
        """Called before `setup`, with its blobs, and the kind of parameters to make."""
        seen = {blob: NumpyBlob(blob) for blob in (*bottoms, *tops)}
        self.bottoms, self.tops = ([seen[blob] for blob in side] for side in (bottoms, tops))
        self.instance.bottoms_and_tops = list(seen.values())
        params: BlobVec = self.instance.blobs
        params.dtype, params.device = dtype, device

    def call(self, method: str) -> None:
        """As in Caffe, each call gets lists of its own."""
        getattr(self.instance, method)(list(self.bottoms), list(self.tops))

    def call_backward(self, propagate_down: Sequence[bool]) -> None:
        backward = self.instance.backward  # type: ignore[attr-defined]
        backward(list(self.tops), list(propagate_down), list(self.bottoms))

    def setup(self, *bottoms: Shape) -> list[Param]:
        for blob, shape in zip(self.bottoms, bottoms, strict=True):
            blob.reshape(*shape)
        self.call("setup")
        self.call("reshape")
        vars(self.instance)["blobs"] = FixedBlobVec(self.instance.blobs)
        return [
            Param(
                f"blob{index}", blob.torch_blob.shape, _AsSetUp(values=blob.torch_blob.data.clone())
            )
            for index, blob in enumerate(self.instance.blobs)
        ]

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        """The latest shapes. The user's `reshape` may read values, so forward calls it."""
        return [top.torch_blob.shape for top in self.tops]

    def forward(self, ctx: Context, *inputs: Tensor) -> Sequence[Tensor]:
        if is_exporting():
            raise ConversionError("Python code cannot be exported; stop before it with outputs=")
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(ctx, inputs)

    def _run(self, ctx: Context, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self.instance.phase = LayerPhase(not ctx.training)
        for blob, values in zip(self._inputs, inputs, strict=True):
            blob.reshape(*values.shape)
            blob.torch_blob.data = values
        self.call("reshape")
        self.call("forward")
        # A layer may keep statistics in its parameters.
        for blob, values in zip(self.instance.blobs, inputs[len(self.bottoms) :], strict=True):
            if not torch.equal(blob.torch_blob.data, values.to(blob.torch_blob.data)):
                values.data.copy_(blob.torch_blob.data)
        self._forwards += 1
        ctx.save(torch.tensor(self._forwards, device="cpu"))
        like = inputs[0] if inputs else torch.empty(0)
        return [top.torch_blob.data.to(like, copy=True) for top in self.tops]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Sequence[Tensor]:
        if int(ctx.saved[0]) != self._forwards:
            raise UsageError(
                f"the Python layer {self.module}.{self.layer} remembers only its latest forward; "
                "call backward before the next one"
            )
        for blob, values in zip([*self._inputs, *self.tops], [*ctx.inputs, *ctx.tops], strict=True):
            blob.torch_blob.data = values
            blob.torch_blob.diff.zero_()
        for top, diff in zip(self.tops, top_diffs, strict=True):
            top.torch_blob.diff = diff
        self.call_backward(ctx.needs[: len(self.bottoms)])
        pairs = zip(self._inputs, ctx.inputs, strict=True)
        return [blob.torch_blob.diff.to(like, copy=True) for blob, like in pairs]

    @property
    def _inputs(self) -> list[NumpyBlob]:
        return [*self.bottoms, *self.instance.blobs]


def python_layer(spec: Message, allowed: bool, replaced: Collection[str]) -> Layer | None:
    """The layer, if it is a Python one that no registered type or set of inputs stands in for.

    A built-in stand-in gives way to the project's own module, if that may run.
    """
    if spec.type != "Python" or find_layer_type("Python"):
        return None
    if find_variant(spec) and not (allowed and _has_own_module(spec.python_param.module)):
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


def _has_own_module(module: str) -> bool:
    try:
        return _import_if_present(module) is not None
    except ImportError as error:
        raise type(error)(
            f"the project's own {module!r} cannot be imported: {error}. Mend that, or take its "
            "folder off PYTHONPATH to run the built-in layer, with its default settings",
            name=error.name,
        ) from error


def _import_if_present(module: str) -> ModuleType | None:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks something itself
        return None


def _find_class(module: str, name: str) -> type[UserLayer]:
    if not (module and name) or module.startswith("."):
        raise DefinitionError("give python_param a module and a layer")
    found = _import_if_present(module)
    if found is None:
        raise DefinitionError(f"there is no module {module!r}; put its folder on PYTHONPATH")
    if not hasattr(found, name):
        raise DefinitionError(f"module {module!r} has no {name!r}{did_you_mean(name, dir(found))}")
    kind = getattr(found, name)
    if not (isinstance(kind, type) and issubclass(kind, UserLayer)):
        raise DefinitionError(f"{module}.{name} must be a subclass of caffe.Layer")
    return kind
