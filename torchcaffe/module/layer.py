"""One layer of a loaded model, as users and their tools meet it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CaffeError, UsageError
from ..formats import schema
from ..layers import Layer, Source
from ..layers.heads import fresh_filler
from ..runtime.net_module import copy_module
from ..runtime.site import Site
from ..runtime.unit import Unit

_STOCK_TENSORS = frozenset(("weight", "bias", "running_mean", "running_var", "num_batches_tracked"))

USE_TO_TORCH = "torchcaffe.to_torch(model) gives the net in torch.nn's own types"


class LayerModule(Unit):
    """Takes the layer's bottoms, and returns its top or a tuple of them."""

    def __init__(self, layer: Layer, site: Site, tensors: Sequence[Tensor], like: Tensor) -> None:
        super().__init__(layer, site, tensors)
        if isinstance(layer, Source):
            self.register_buffer("_like", like.clone(), persistent=False)  # follows .to()

    def reset_parameters(self) -> None:
        """Start again from the prototxt's fillers. Weights without one start at random."""
        with torch.no_grad():
            for param in self.site.params:
                tensor = getattr(self, param.name)
                # Drawn on the CPU, so that one seed gives the same net on every device.
                blank = torch.empty(param.shape, dtype=tensor.dtype, device="cpu")
                tensor.copy_(fresh_filler(self.layer, param).fill(blank).view(tensor.shape))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in _setting_names() or "site" not in vars(self):
                raise
        raise AttributeError(
            f"{self.site.label} has no {name!r}: it is Caffe's {self.site.type}, not a layer of "
            f"torch.nn. {USE_TO_TORCH}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_assignment(name, value)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._check_assignment(name, param)
        super().register_parameter(name, param)

    def _check_assignment(self, name: str, value: object) -> None:
        """What stock modules take as a setting would be ignored here."""
        if "site" not in vars(self):  # a blank copy, which a tracer is filling
            return
        try:
            if name in self._held:
                self.check_tensor(name, value)
            elif name != "training" and name not in vars(self) and self._is_setting(name):
                raise UsageError(
                    f"to assign {name!r} would have no effect, as its settings come from the "
                    "prototxt; change that, or put a module of your own in this layer's place. "
                    + USE_TO_TORCH
                )
        except CaffeError as error:
            raise self.named(error) from None

    def _is_setting(self, name: str) -> bool:
        return name in _setting_names() or name in self.layer.describe()

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return copy_module(self, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        from .pickling import reduce_layer

        return reduce_layer(self)


class _BatchNorm(LayerModule):
    """The loop that freezes BatchNorm finds it. It has no stock attribute, so no tool can miss."""

    _version = nn.Module._version  # noqa: SLF001
    _load_from_state_dict = nn.Module._load_from_state_dict  # noqa: SLF001


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):  # type: ignore[misc]
    pass


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):  # type: ignore[misc]
    pass


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):  # type: ignore[misc]
    pass


def layer_module(layer: Layer, site: Site, tensors: Sequence[Tensor], like: Tensor) -> LayerModule:
    kind = LayerModule
    if layer.normalises_batches:
        axes = len(site.bottom_shapes[0])
        kind = BatchNorm1d if axes < 4 else BatchNorm2d if axes == 4 else BatchNorm3d
    return kind(layer, site, tensors, like)


@cache
def _setting_names() -> frozenset[str]:
    """The settings of torch's layers and of Caffe's."""
    stock = [getattr(kind, "__constants__", ()) for kind in vars(nn).values()]
    blocks = schema.bvlc().LayerParameter.DESCRIPTOR.fields
    caffes = [
        block.message_type.fields_by_name for block in blocks if block.name.endswith("_param")
    ]
    names = {name for names in (*stock, *caffes) for name in names}
    return frozenset(
        (names | {"output_size", "dims"} | _STOCK_TENSORS) - {"type", "source", "module"}
    )
