"""Caffe's initialisers. They draw from torch's generator, so `torch.manual_seed` repeats them."""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ..errors import DefinitionError, did_you_mean
from .shapes import Shape, count, show

_TYPES = (
    *("bilinear", "constant", "gaussian", "msra", "positive_unitball", "uniform", "xavier"),
    "diagonal",  # FlowNet's
    "gaussian_unitball",  # happynear's
)


@dataclass(frozen=True)
class Filler:
    """A FillerParameter, with its fields and defaults."""

    type: str = "constant"
    value: float = 0.0
    min: float = 0.0
    max: float = 1.0
    mean: float = 0.0
    std: float = 1.0
    sparse: int = -1
    variance_norm: str = "FAN_IN"
    diag_val: tuple[float, ...] = ()
    alpha: float = 0.0  # happynear's: the slope of the leaky ReLU that follows an msra filler

    @classmethod
    def from_message(cls, message: Any) -> "Filler":
        """The filler that a FillerParameter describes."""
        values: dict[str, Any] = {f.name: getattr(message, f.name, f.default) for f in fields(cls)}
        values["diag_val"] = tuple(values["diag_val"])
        values["variance_norm"] = message.VarianceNorm.Name(message.variance_norm)
        return cls(**values)

    def check(self, shape: Shape) -> None:
        """Raise if this filler cannot fill that shape."""
        if self.type not in _TYPES:
            raise DefinitionError(f"unknown filler {self.type!r}{did_you_mean(self.type, _TYPES)}")
        if self.sparse < -1 or (self.sparse >= 0 and self.type != "gaussian"):
            raise DefinitionError("only the gaussian filler takes 'sparse', and not below -1")
        if self.sparse > (shape[0] if shape else -1):
            raise DefinitionError(f"'sparse: {self.sparse}' exceeds axis 0 of shape {show(shape)}")
        if self.type == "gaussian" and not self.std > 0:
            raise DefinitionError("a gaussian filler's std must be above 0")
        if self.type == "uniform" and not self.min <= self.max:
            raise DefinitionError("a uniform filler's min must not exceed its max")
        if self.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
            raise DefinitionError(f"the bilinear filler needs a square kernel, not {show(shape)}")

    def fill(self, tensor: Tensor) -> Tensor:
        """Fill a contiguous tensor in place, and return it."""
        shape = tuple(tensor.shape)
        self.check(shape)
        if self.type == "constant" or not tensor.numel():
            return tensor.fill_(self.value)
        if self.type == "uniform":
            return tensor.uniform_(self.min, self.max)
        if self.type == "xavier":
            bound = math.sqrt(3 / self._fan(shape))
            return tensor.uniform_(-bound, bound)
        if self.type == "msra":
            return tensor.normal_(0, math.sqrt(2 / self._fan(shape) / (1 + self.alpha**2)))
        if self.type == "gaussian_unitball":
            rows = tensor.normal_().view(count(shape[:1]), -1)
            rows /= rows.norm(dim=1, keepdim=True)
            return tensor
        if self.type == "positive_unitball":
            rows = tensor.uniform_().view(count(shape[:1]), -1)
            rows /= rows.sum(1, keepdim=True)
            return tensor
        if self.type == "bilinear":
            return tensor.copy_(_bilinear_plane(shape[3], tensor.device).expand(shape))
        if self.type == "diagonal":
            return self._fill_diagonal(tensor)
        tensor.normal_(self.mean, self.std)
        if self.sparse >= 0:
            tensor *= torch.empty_like(tensor).bernoulli_(self.sparse / shape[0])
        return tensor

    def _fill_diagonal(self, tensor: Tensor) -> Tensor:
        """Output n is the mean of input n's window, times `diag_val[n]` or else 1."""
        kernels = tensor.zero_().view(*(*tensor.shape, 1, 1)[:2], -1)
        size = min(kernels.shape[:2])
        values = tensor.new_tensor([*self.diag_val, *[1.0] * size][:size])
        kernels.diagonal().copy_(values / kernels.shape[2])
        return tensor

    def _fan(self, shape: Shape) -> float:
        # From axes 0 and 1 whatever the layer, and with no correction for groups.
        fan_in, fan_out = count(shape[1:]), count(shape) // count(shape[1:2])
        fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
        return fans[self.variance_norm]


def _bilinear_plane(size: int, device: torch.device) -> Tensor:
    taps = torch.arange(size, dtype=torch.float64, device=device)
    profile = 1 - (taps - (size - 1) / 2).abs() / math.ceil(size / 2)
    return torch.outer(profile, profile)
